use anyhow::Result;
use nix::sys::time::{TimeSpec, TimeValLike};
use nix::time::ClockId;

/// Returns the microseconds since 1970, after it has added `step` to them.
pub fn advance(step: i64) -> Result<i64> {
    let now = ClockId::CLOCK_REALTIME.now()? + TimeSpec::microseconds(step);
    if step != 0 {
        ClockId::CLOCK_REALTIME.set_time(now)?;
    }
    Ok(now.num_microseconds())
}
