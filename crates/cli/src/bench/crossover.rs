//! `bench crossover`: `auto` and the 5× rule against every fixed choice, over sizes and with the data on either side.
//!
//! A timing builds the op on inputs that only one side has, evaluates it, and brings the result to that side.

use std::collections::BTreeMap;
use std::io::Write;
use std::time::Instant;

use clap::Args;
use tilewright::select::{Policy, Selector, Target};
use tilewright::{Device, DeviceName, Tensor};

use crate::{Options, Result, write_json};

/// Each way is timed in turn, for this long at a time, in this many rounds or as many as fit in a case's seconds.
const TURN_SECONDS: f64 = 1e-3;
const ROUNDS: std::ops::Range<usize> = 3..15;
const CASE_SECONDS: f64 = 0.25;
/// A way that takes this many seconds, and this many times as long as the best, is left out at larger sizes.
const HOPELESS: (f64, f64) = (0.02, 4.0);

#[derive(Args)]
pub struct Arguments {
    /// The largest number of elements. Sizes start at 1,000, with two to each power of ten
    #[arg(long, value_name = "N", default_value_t = 100_000_000)]
    largest: usize,
}

#[derive(Clone, Copy, Debug, serde::Serialize)]
#[serde(rename_all = "lowercase")]
enum Op {
    Add,
    Tanh,
    Sum,
    /// Of square matrices, with that many elements in the operands and the result together.
    Matmul,
}

impl Op {
    fn shape(self, elements: usize) -> [usize; 2] {
        if let Op::Matmul = self { [(elements / 3).isqrt(); 2] } else { [1, elements] }
    }

    fn build(self, [a, b]: &[Tensor; 2]) -> Tensor {
        match self {
            Op::Add => a + b,
            Op::Tanh => a.tanh(),
            Op::Sum => a.sum(1),
            Op::Matmul => a.matmul(b),
        }
    }
}

#[derive(serde::Serialize)]
struct Case {
    op: Op,
    elements: usize,
    /// The device that has the inputs, and gets the result.
    data: String,
    /// The median of each fixed choice, and of `auto` and `rule`.
    us: BTreeMap<String, f64>,
    predicted_us: BTreeMap<String, f64>,
    best: String,
    chosen: String,
    /// The times of `auto` and of the rule over that of the best fixed choice.
    auto_ratio: f64,
    rule_ratio: Option<f64>,
}

#[derive(serde::Serialize)]
struct Score {
    cases: usize,
    within_10_percent: usize,
    worst_ratio: f64,
}

impl Score {
    /// A case with no ratio was left out as hopeless, and is a miss.
    fn of(ratios: impl Iterator<Item = Option<f64>> + Clone) -> Score {
        Score {
            cases: ratios.clone().count(),
            within_10_percent: ratios.clone().flatten().filter(|&ratio| ratio <= 1.1).count(),
            worst_ratio: ratios.flatten().fold(0.0, f64::max),
        }
    }
}

pub fn run(arguments: &Arguments, options: &Options, out: &mut impl Write) -> Result<()> {
    let auto = options.open(DeviceName::Auto)?.expecting(u64::MAX);
    let selector = auto.selector()?;
    let mut ways = Vec::new();
    for candidate in selector.candidates() {
        ways.push((candidate.target.to_string(), auto.device_of(candidate.target)?));
    }
    let sides = [auto.host()?].into_iter().chain(ways.iter().map(|(_, device)| device.clone()).filter(Device::is_gpu));
    let sides = Vec::from_iter(sides);
    let rule = auto.with_policy(Policy::GREGG_HAZELWOOD)?;
    ways.extend([("auto".into(), auto.clone()), ("rule".into(), rule)]);

    let sizes = (6..).map(|half| 10f64.powf(f64::from(half) / 2.0).round() as usize);
    let (sizes, mut cases) = (sizes.take_while(|&size| size <= arguments.largest.max(1000)), Vec::new());
    for side in &sides {
        for op in [Op::Add, Op::Tanh, Op::Sum, Op::Matmul] {
            let mut ways = ways.clone();
            for elements in sizes.clone() {
                let case = measure(op, elements, side, &ways, &auto)?;
                let least = case.us[&case.best];
                ways.retain(|(name, _)| name == "auto" || case.us[name] < (HOPELESS.0 * 1e6).max(HOPELESS.1 * least));
                cases.push(case);
            }
        }
    }
    report(&selector, &cases, options, out)
}

fn measure(op: Op, elements: usize, side: &Device, ways: &[(String, Device)], auto: &Device) -> Result<Case> {
    let shape = op.shape(elements);
    let stored = [1, 2].map(|seed| Tensor::uniform([shape[0] * shape[1]], seed));
    side.eval(&[&stored[0], &stored[1]])?;
    // A reshape shares its memory, but not the copies that other devices have made.
    let fresh = || -> Result<[Tensor; 2]> {
        let inputs = stored.each_ref().map(|values| values.reshape(shape));
        Ok(side.eval(&[&inputs[0], &inputs[1]]).map(|()| inputs)?)
    };
    let once = |device: &Device| -> Result<(f64, Tensor)> {
        let (inputs, start) = (fresh()?, Instant::now());
        let result = op.build(&inputs).to(device)?;
        if result.device().is_some_and(|home| home.is_gpu() != side.is_gpu()) {
            side.eval(&[&result])?;
        }
        Ok((start.elapsed().as_secs_f64(), result))
    };
    let mut want = None;
    for (name, device) in ways {
        let total = f64::from(once(device)?.1.flatten(0, -1).mean(0).to(auto)?.item::<f32>()?);
        let want = *want.get_or_insert(total);
        if !(0.0..=1e-3).contains(&((total - want) / want).abs()) {
            return Err(format!("{op:?} of {elements} elements has the mean {total} by {name}, and not {want}").into());
        }
    }
    let (begin, mut times) = (Instant::now(), vec![Vec::new(); ways.len()]);
    for round in
        (0..ROUNDS.end).take_while(|&round| round < ROUNDS.start || begin.elapsed().as_secs_f64() < CASE_SECONDS)
    {
        // The order turns, so that no way always follows the same one.
        for index in (0..ways.len()).map(|index| (index + round) % ways.len()) {
            // The way before leaves caches cold and threads asleep, so a turn's first run is not timed.
            once(&ways[index].1)?;
            let (start, mut turn) = (Instant::now(), Vec::new());
            while turn.is_empty() || start.elapsed().as_secs_f64() < TURN_SECONDS {
                turn.push(once(&ways[index].1)?.0);
            }
            times[index].push(median(turn));
        }
    }
    let us = BTreeMap::from_iter(ways.iter().zip(times).map(|((name, _), times)| (name.clone(), median(times) * 1e6)));
    let fixed = ways.iter().filter(|(_, device)| device.kind() != DeviceName::Auto).map(|(name, _)| name);
    let best = fixed.min_by(|a, b| us[*a].total_cmp(&us[*b])).ok_or("no fixed choice is left")?.clone();
    let choice = auto.choose(&[&op.build(&fresh()?)])?;
    Ok(Case {
        op,
        elements,
        data: side.name().into(),
        predicted_us: choice.estimates.iter().map(|one| (one.target.to_string(), one.run() * 1e6)).collect(),
        chosen: choice.target.to_string(),
        auto_ratio: us["auto"] / us[&best],
        rule_ratio: us.get("rule").map(|rule| rule / us[&best]),
        us,
        best,
    })
}

/// The lower one, of an even number.
fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[(times.len() - 1) / 2]
}

fn report(selector: &Selector, cases: &[Case], options: &Options, out: &mut impl Write) -> Result<()> {
    let auto = Score::of(cases.iter().map(|case| Some(case.auto_ratio)));
    let rule = Score::of(cases.iter().map(|case| case.rule_ratio));
    if options.json {
        return write_json(out, &serde_json::json!({ "cases": cases, "auto": auto, "rule": rule }));
    }
    let targets = selector.candidates().iter().map(|candidate| candidate.target);
    let names = Vec::from_iter(targets.map(|target: Target| target.to_string()).chain(["auto".into(), "rule".into()]));
    let heads = String::from_iter(names.iter().map(|name| format!(" {name:>11}")));
    writeln!(out, "{:7} {:7} {:>10}{heads}  {:8} auto/best", "op", "data", "elements", "chosen")?;
    for Case { op, elements, data, us, chosen, auto_ratio, .. } in cases {
        let cell = |name| us.get(name).map_or(format!(" {:>11}", "-"), |us| format!(" {us:11.1}"));
        let (op, cells) = (format!("{op:?}").to_lowercase(), String::from_iter(names.iter().map(cell)));
        writeln!(out, "{op:7} {data:7} {elements:10}{cells}  {chosen:8} {auto_ratio:.2}")?;
    }
    writeln!(out, "Times are µs. A dash marks what was far too slow at a smaller size.")?;
    for (name, Score { cases, within_10_percent, worst_ratio }) in [("auto", auto), ("the 5× rule", rule)] {
        writeln!(
            out,
            "{name}: within 10% of the best in {within_10_percent} of {cases} cases, at worst {worst_ratio:.2}×"
        )?;
    }
    Ok(())
}
