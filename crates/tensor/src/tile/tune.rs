//! Choosing among tile sizes by timing them.

use std::fmt::Write;
use std::time::Duration;

use tilewright_graph::{Error, Result};

use crate::{Device, Tensors, plan};

/// About how long each candidate is timed for.
const SAMPLE: Duration = Duration::from_millis(2);

/// The candidate whose tensors this device computes fastest.
///
/// The choice is kept with the kernel cache, for this code, these shapes and this device, so asking again times
/// nothing, in a later process too. A candidate that the device cannot run is passed over. Tile sizes may change the
/// order of a sum, so where every machine must give the same bits, fix them.
pub fn tune<'c, C, T: Tensors>(device: &Device, candidates: &'c [C], compute: impl Fn(&C) -> T) -> Result<&'c C> {
    let (all, mut key) = (Vec::from_iter(candidates.iter().map(compute)), String::from("tune"));
    for results in &all {
        let plan = plan(&Vec::from_iter(results.list()))?;
        _ = write!(key, "\n{:?} {:?}\n{plan:#}", plan.inputs, plan.outputs);
    }
    if let Some(known) = device.choice(&key).and_then(|choice| candidates.get(choice.parse::<usize>().ok()?)) {
        return Ok(known);
    }
    let time = |results: &T| {
        let tensors = Vec::from_iter(results.list());
        let once = device.time(&tensors, 1)?;
        device.time(&tensors, (SAMPLE.div_duration_f64(once) as usize).clamp(1, 100))
    };
    let times: Vec<_> = all.iter().map(time).collect();
    let Some((_, best)) = times.iter().zip(0..).filter_map(|(time, index)| Some((time.as_ref().ok()?, index))).min()
    else {
        return Err(times
            .into_iter()
            .find_map(Result::err)
            .unwrap_or(Error::Invalid("there is no candidate to tune".into())));
    };
    device.set_choice(&key, &best.to_string());
    Ok(&candidates[best])
}
