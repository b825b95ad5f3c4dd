//! Runs one test as a quick seeded one, or under libFuzzer if `cargo xtask fuzz` has built it.
//!
//! cargo-fuzz would need a program for each test, and so could not reach the launcher's parsers.

#[cfg(fuzzing)]
mod guided;
mod input;

use std::panic::{self, AssertUnwindSafe};

pub use self::input::{altered, fields, joined, pieces};

const QUICK_ROUNDS: usize = 200;

/// Gives `test` each of `seeds`, which are sound inputs, and then damaged ones.
pub fn run(seeds: &[Vec<u8>], mut test: impl FnMut(&[u8])) {
    #[cfg(fuzzing)]
    guided::run_if_asked(seeds, &mut test);
    let mut random = fastrand::Rng::with_seed(1);
    let damaged = (0..QUICK_ROUNDS).map(|round| damage(&seeds[round % seeds.len()], &mut random));
    for input in seeds.iter().cloned().chain(damaged) {
        if let Err(cause) = panic::catch_unwind(AssertUnwindSafe(|| test(&input))) {
            eprintln!("The input was b\"{}\"", input.escape_ascii());
            panic::resume_unwind(cause);
        }
    }
}

fn damage(seed: &[u8], random: &mut fastrand::Rng) -> Vec<u8> {
    let mut input = seed.to_vec();
    for _ in 0..random.usize(1..6) {
        let at = random.usize(..=input.len());
        let end = input.len().min(at + random.usize(1..9));
        match random.u8(..5) {
            0 => drop(input.drain(at..end)),
            1 => drop(input.splice(at..at, input[at..end].to_vec())),
            2 => input[at..end].fill(0xff),
            _ => random.fill(&mut input[at..end.min(at + 1)]),
        }
    }
    input
}
