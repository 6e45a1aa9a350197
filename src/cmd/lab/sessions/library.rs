//! The sessions that clients choose from.

use anyhow::ensure;
use foldhash::{HashMap, HashSet};

use crate::cmd::lab::workload::trace::{Id, Line};

pub struct Library {
    /// There is at least one, and each has at least one turn.
    pub sessions: Vec<Vec<Line>>,
    /// The blocks that several sessions have, such as a system prompt's. Two plays of one session
    /// share only these.
    pub common_blocks: HashSet<Id>,
}

impl Library {
    /// A line that names no session is one of its own.
    pub fn of(mut lines: Vec<Line>) -> anyhow::Result<Self> {
        ensure!(lines.iter().any(|line| line.session_id.is_some()), "no request has a session_id");
        if lines.iter().all(|line| line.timestamp.is_some()) {
            lines.sort_by(|a, b| a.timestamp.unwrap_or(0.0).total_cmp(&b.timestamp.unwrap_or(0.0)));
        }
        let (mut sessions, mut positions) = (Vec::<Vec<Line>>::new(), HashMap::default());
        for mut line in lines {
            let new = sessions.len();
            let position = line.session_id.map_or(new, |id| *positions.entry(id).or_insert(new));
            let Some(turns) = sessions.get_mut(position) else {
                sessions.push(vec![line]);
                continue;
            };
            let gap = || Some((line.timestamp? - turns.last()?.timestamp?).max(0.0));
            line.delay = line.delay.or_else(gap);
            let (turn, session) = (turns.len() + 1, position + 1);
            ensure!(line.delay.is_some(), "turn {turn} of session number {session} has no delay");
            turns.push(line);
        }
        Ok(Self::new(sessions))
    }

    pub fn new(sessions: Vec<Vec<Line>>) -> Self {
        let (mut owners, mut common_blocks) = (HashMap::default(), HashSet::default());
        for (session, turns) in sessions.iter().enumerate() {
            let mut earlier: &[Id] = &[];
            for Line { hash_ids, .. } in turns {
                let repeated = earlier.iter().zip(hash_ids).take_while(|(a, b)| a == b).count();
                let is_common = |id: &&Id| *owners.entry(**id).or_insert(session) != session;
                common_blocks.extend(hash_ids[repeated..].iter().filter(is_common));
                earlier = hash_ids;
            }
        }
        Self { sessions, common_blocks }
    }

    pub fn has_starts(&self) -> bool {
        self.sessions.iter().all(|turns| turns[0].timestamp.is_some())
    }
}
