//! Measurements by turns, each with a time limit.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use slipway_tests::{Run, Sandbox};

use crate::ROUNDS;
use crate::report::{Row, Sample, Target};

const TIME_LIMIT: Duration = Duration::from_secs(600);
/// A prefix that fails a hung command. The limit leaves time for an image build.
pub const IN_TIME: &str = "timeout 3600";

/// Calls `end` if `work` hangs.
pub fn ended_by<T>(end: impl FnOnce() + Send + 'static, work: impl FnOnce() -> T) -> T {
    let (_working, ended) = mpsc::channel::<()>();
    std::thread::spawn(move || {
        if ended.recv_timeout(TIME_LIMIT) == Err(RecvTimeoutError::Timeout) {
            eprintln!("A measurement has taken more than {TIME_LIMIT:?}.");
            end();
        }
    });
    work()
}

/// Force-stops the machine if `work` hangs, which makes `work` fail.
pub fn in_time<T>(home: &Sandbox, work: impl FnOnce() -> T) -> T {
    let mut cut = home.words("slipway down --force");
    ended_by(move || drop(cut.outcome()), work)
}

/// `measure` gets the side, of which ours is 0, and the round.
pub fn compare(
    (what, unit): (&str, &str),
    names: [&str; 2],
    target: Target,
    mut measure: impl FnMut(usize, usize) -> f64,
) -> Row {
    let rounds: Vec<_> = (0..ROUNDS).map(|round| [0, 1].map(|side| measure(side, round))).collect();
    let [ours, peer] = [0, 1].map(|side| Sample::column(names[side], &rounds, side));
    Row::new(what, unit, ours, peer, target)
}
