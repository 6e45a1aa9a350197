//! Generated workloads: Poisson arrivals, log-normal lengths, shared prefixes and conversations.

use std::{collections::BTreeMap, f64::consts::TAU, iter, time::Duration};

use fastrand::Rng;

use super::{MAX_TOKENS, Part, Request, mix};
use crate::cmd::lab::number_in;

/// A conversation's next turn waits for its reply at this pace, and then for its user.
const SECONDS_PER_REPLY_TOKEN: f64 = 0.03;
const MEAN_THINKING_SECONDS: f64 = 2.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Preset {
    /// 150 prefixes of 6,000 tokens, each request with a question of 1,200
    Groups,
    /// 400 prefixes of 6,000 tokens, and short replies
    Many,
    /// One prefix of 6,000 tokens
    Hot,
    /// 40% short questions on one prefix of 16,000 tokens, among unshared prompts of 2,000
    Spike,
    /// Conversations of 4 to 20 turns, on 20 system prompts, growing by 1,200 tokens from 6,000
    Agents,
    /// Unshared prompts of 4,000 tokens
    Unique,
    /// 2,000 documents of 10,000 tokens, some far more popular than others
    Docs,
    /// Conversations of 1 to 5 short turns, with long replies
    Chat,
    /// The same as groups, but in a simulation half the pods run at half speed
    MixGroups,
    /// The same as docs, but in a simulation half the pods run at half speed
    MixDocs,
}

/// The parameters of a generated workload. Lengths are means, in tokens.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// The number of shared prefixes. With none, each conversation has an opening of its own.
    prefixes: u32,
    prefix_tokens: u32,
    is_zipf: bool,
    /// The share of requests that have an opening of their own instead, and its length.
    one_offs: (f64, u32),
    question_tokens: u32,
    output_tokens: u32,
    turns: (u32, u32),
    /// The standard deviation of a length's logarithm.
    spread: f64,
}

/// Changes to a preset.
#[derive(Clone, Copy, Debug, Default, clap::Args)]
#[group(conflicts_with_all = ["trace", "sessions"])]
pub struct ShapeFlags {
    /// How many shared prefixes there are; with 0, nothing is shared
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(..=10_000_000))]
    prefixes: Option<u32>,
    /// The mean number of tokens in a prefix
    #[arg(long, value_name = "N", value_parser = tokens_from(0))]
    prefix_tokens: Option<u32>,
    /// The mean number of tokens that each request adds to its prefix
    #[arg(long, value_name = "N", value_parser = tokens_from(1))]
    question_tokens: Option<u32>,
    /// The mean number of tokens in a reply
    #[arg(long, value_name = "N", value_parser = tokens_from(1))]
    output_tokens: Option<u32>,
    /// How much lengths vary, as the sigma of a log-normal distribution; 0 makes them exact [default: 0.5]
    #[arg(long, value_name = "SIGMA", value_parser = number_in(0.0..=2.0))]
    spread: Option<f64>,
}

fn tokens_from(least: i64) -> clap::builder::RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(least..=MAX_TOKENS.into())
}

impl Preset {
    pub fn has_slow_pods(self) -> bool {
        matches!(self, Self::MixGroups | Self::MixDocs)
    }

    pub fn shape(self, flags: ShapeFlags) -> Shape {
        let groups = Shape {
            prefixes: 150,
            prefix_tokens: 6000,
            is_zipf: false,
            one_offs: (0.0, 0),
            question_tokens: 1200,
            output_tokens: 300,
            turns: (1, 1),
            spread: 0.5,
        };
        let unshared = Shape { prefixes: 0, prefix_tokens: 0, ..groups };
        let short_questions = Shape { question_tokens: 100, ..groups };
        let shape = match self {
            Self::Groups | Self::MixGroups => groups,
            Self::Many => Shape { prefixes: 400, output_tokens: 100, ..groups },
            Self::Hot => Shape { prefixes: 1, ..groups },
            Self::Spike => Shape {
                prefixes: 1,
                prefix_tokens: 16_000,
                one_offs: (0.6, 1900),
                ..short_questions
            },
            Self::Agents => Shape {
                prefixes: 20,
                prefix_tokens: 5000,
                question_tokens: 1000,
                output_tokens: 200,
                turns: (4, 20),
                ..groups
            },
            Self::Unique => Shape { question_tokens: 4000, ..unshared },
            Self::Docs | Self::MixDocs => Shape {
                prefixes: 2000,
                prefix_tokens: 10_000,
                is_zipf: true,
                output_tokens: 100,
                ..short_questions
            },
            Self::Chat => {
                Shape { question_tokens: 150, output_tokens: 800, turns: (1, 5), ..unshared }
            }
        };
        Shape {
            prefixes: flags.prefixes.unwrap_or(shape.prefixes),
            prefix_tokens: flags.prefix_tokens.unwrap_or(shape.prefix_tokens),
            question_tokens: flags.question_tokens.unwrap_or(shape.question_tokens),
            output_tokens: flags.output_tokens.unwrap_or(shape.output_tokens),
            spread: flags.spread.unwrap_or(shape.spread),
            ..shape
        }
    }
}

struct Conversation {
    history: Vec<Part>,
    turns_left: u32,
}

impl Shape {
    /// Each arrival takes the turn of a conversation that is due, or else starts one.
    pub(super) fn requests(&self, rate: f64, seed: u64) -> impl Iterator<Item = Request> {
        let (mut random, mut at) = (Rng::with_seed(mix(seed, 0)), Duration::ZERO);
        let prefixes = self.prefixes(&mut random);
        let mut paused = BTreeMap::<(Duration, u64), Conversation>::new();
        iter::repeat_with(move || {
            let due = paused.first_entry().filter(|next| next.key().0 <= at).map(|e| e.remove());
            let is_one_off = random.f64() < self.one_offs.0;
            let Conversation { mut history, turns_left } = due.unwrap_or_else(|| Conversation {
                history: Vec::from_iter(self.opening(&prefixes, is_one_off, &mut random)),
                turns_left: random.u32(self.turns.0..=self.turns.1),
            });
            history.push(self.part(self.question_tokens, &mut random));
            let reply = self.part(self.output_tokens, &mut random);
            let request = Request { at, prompt: history.clone(), reply };
            if turns_left > 1 {
                history.push(reply);
                let reading = f64::from(reply.tokens) * SECONDS_PER_REPLY_TOKEN;
                let pause = reading + exponential(&mut random) * MEAN_THINKING_SECONDS;
                let key = (at + Duration::from_secs_f64(pause), reply.id);
                paused.insert(key, Conversation { history, turns_left: turns_left - 1 });
            }
            at += Duration::from_secs_f64(exponential(&mut random) / rate);
            request
        })
    }

    /// Each prefix, with the sum of its weight and those before it.
    fn prefixes(&self, random: &mut Rng) -> Vec<(Part, f64)> {
        let mut total = 0.0;
        let prefix = |rank: u32| {
            total += if self.is_zipf { 1.0 / f64::from(rank) } else { 1.0 };
            let part = self.part(self.prefix_tokens, random);
            // One draw must not decide the load of a whole run.
            let tokens = if self.prefixes == 1 { self.prefix_tokens } else { part.tokens };
            (Part { tokens, ..part }, total)
        };
        (1..=self.prefixes).map(prefix).collect()
    }

    fn opening(
        &self,
        prefixes: &[(Part, f64)],
        is_one_off: bool,
        random: &mut Rng,
    ) -> Option<Part> {
        match prefixes.last() {
            _ if is_one_off => Some(self.part(self.one_offs.1, random)),
            _ if self.prefix_tokens == 0 => None,
            None => Some(self.part(self.prefix_tokens, random)),
            Some((_, total)) => {
                let point = random.f64() * total;
                Some(prefixes[prefixes.partition_point(|&(_, sum)| sum < point)].0)
            }
        }
    }

    fn part(&self, mean_tokens: u32, random: &mut Rng) -> Part {
        let tokens = (f64::from(mean_tokens) * log_normal(self.spread, random)).round() as u32;
        Part { id: random.u64(..), tokens: tokens.clamp(1, MAX_TOKENS) }
    }
}

/// An exponential sample with a mean of 1.
fn exponential(random: &mut Rng) -> f64 {
    -(1.0 - random.f64()).ln()
}

/// A log-normal sample with a mean of 1.
pub fn log_normal(sigma: f64, random: &mut Rng) -> f64 {
    let normal = (2.0 * exponential(random)).sqrt() * (TAU * random.f64()).cos();
    (sigma * normal - sigma * sigma / 2.0).exp()
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::cmd::lab::workload::tokens_of;

    fn sample(preset: Preset, seed: u64) -> Vec<Request> {
        preset.shape(ShapeFlags::default()).requests(20.0, seed).take(5000).collect()
    }

    #[test]
    fn rates_and_lengths_have_their_means() {
        for (preset, prompt, output) in
            [(Preset::Hot, 7200, 300), (Preset::Spike, 7640, 300), (Preset::Unique, 4000, 300)]
        {
            let requests = sample(preset, 1);
            let is_near = |of: fn(&Request) -> u32, mean: u32| {
                (requests.iter().map(of).sum::<u32>() / 5000).abs_diff(mean) <= mean / 25
            };
            assert!(is_near(|request| tokens_of(&request.prompt), prompt), "{preset:?}");
            assert!(is_near(|request| request.reply.tokens, output), "{preset:?}");
            assert!(requests[4999].at.as_secs().abs_diff(250) < 10);
        }
    }

    #[test]
    fn a_seed_decides_the_requests_and_their_prefixes() {
        let prefixes = |seed| -> HashSet<_> {
            sample(Preset::Groups, seed).iter().map(|request| request.prompt[0].id).collect()
        };
        assert_eq!(sample(Preset::Agents, 1), sample(Preset::Agents, 1));
        assert_eq!((prefixes(1).len(), prefixes(1).intersection(&prefixes(2)).count()), (150, 0));
    }

    #[test]
    fn a_turn_repeats_the_last_one_and_its_reply_after_time_to_read_it() {
        let requests = sample(Preset::Agents, 1);
        let first = &requests[0];
        let second = requests[1..].iter().find(|r| r.prompt[1] == first.prompt[1]).unwrap();
        assert_eq!(second.prompt[..3], [first.prompt[0], first.prompt[1], first.reply]);
        assert!(second.at.as_secs_f64() >= f64::from(first.reply.tokens) * 0.03);
    }
}
