//! An extended Kalman filter over positive numbers, which it keeps by their logarithms.
//!
//! So a cost cannot turn negative, errors are relative, and a guess that is a hundred times too
//! low is as easy to mend as one that is twice too low.

use std::array;

/// No estimate strays further than this factor from its first guess.
const MOST_FACTOR: f64 = 1e5;
/// The relative change by which a derivative is measured.
const NUDGE: f64 = 0.01;

/// A first guess at a number. The rest are standard deviations of its logarithm.
#[derive(Clone, Copy, Debug)]
pub struct Guess {
    pub value: f64,
    /// How far off it may be by itself.
    pub doubt: f64,
    /// How far off it may be together with the others.
    pub shared_doubt: f64,
}

#[derive(Clone, Debug)]
pub struct Estimate<const N: usize> {
    pub values: [f64; N],
    guesses: &'static [Guess; N],
    covariance: [[f64; N]; N],
}

/// How one prediction depends on an [`Estimate`].
pub struct Influence<const N: usize> {
    gradient: [f64; N],
    /// Each number's covariance with the prediction.
    covariance: [f64; N],
}

impl<const N: usize> Influence<N> {
    /// What the estimate's doubt adds to the variance of the prediction.
    pub fn variance(&self) -> f64 {
        dot(&self.gradient, &self.covariance).max(0.0)
    }
}

impl<const N: usize> Estimate<N> {
    pub fn new(guesses: &'static [Guess; N]) -> Self {
        let entry = |row: usize, column: usize| {
            let own = if row == column { guesses[row].doubt.powi(2) } else { 0.0 };
            own + guesses[row].shared_doubt * guesses[column].shared_doubt
        };
        let covariance = array::from_fn(|row| array::from_fn(|column| entry(row, column)));
        Self { values: guesses.map(|guess| guess.value), guesses, covariance }
    }

    pub fn influence(&self, predict: impl Fn(&[f64; N]) -> f64) -> Influence<N> {
        let predicted = predict(&self.values);
        let gradient = array::from_fn(|at| {
            let mut values = self.values;
            values[at] *= 1.0 + NUDGE;
            (predict(&values) / predicted - 1.0) / NUDGE
        });
        Influence { gradient, covariance: self.covariance.map(|row| dot(&row, &gradient)) }
    }

    /// Takes its part of a prediction's `error`, which has this `variance` from all its causes.
    pub fn correct(&mut self, influence: &Influence<N>, error: f64, variance: f64) {
        for (at, row) in self.covariance.iter_mut().enumerate() {
            let (gain, guess) = (influence.covariance[at] / variance, self.guesses[at].value);
            let value = self.values[at] * (gain * error).exp();
            self.values[at] = value.clamp(guess / MOST_FACTOR, guess * MOST_FACTOR);
            row.iter_mut()
                .zip(influence.covariance)
                .for_each(|(entry, with)| *entry -= gain * with);
        }
    }

    /// Adds `variance` to the numbers that a prediction rests on, since they may have changed.
    pub fn unsettle(&mut self, influence: &Influence<N>, variance: f64) {
        for (at, row) in self.covariance.iter_mut().enumerate() {
            let Guess { doubt, shared_doubt, .. } = self.guesses[at];
            // Doubt that no observation can lessen would otherwise grow without end.
            let room = (doubt * doubt + shared_doubt * shared_doubt - row[at]).max(0.0);
            row[at] += room.min(variance * influence.gradient[at].abs().min(1.0));
        }
    }

    /// Returns part of the way to the first guesses, and to their doubt.
    pub fn fade(&mut self, kept: f64) {
        let first = Self::new(self.guesses);
        for (value, guess) in self.values.iter_mut().zip(first.values) {
            *value = guess * (*value / guess).powf(kept);
        }
        for (entry, first) in
            self.covariance.as_flattened_mut().iter_mut().zip(first.covariance.as_flattened())
        {
            *entry = first + kept * kept * (*entry - first);
        }
    }
}

fn dot<const N: usize>(left: &[f64; N], right: &[f64; N]) -> f64 {
    left.iter().zip(right).map(|(left, right)| left * right).sum()
}
