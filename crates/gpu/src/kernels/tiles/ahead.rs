//! A loop that keeps its next few turns' loads in flight, in registers.

use tilewright_kernel::Val;

use super::fragment::values;

/// Calls `work(prepared, at, fetch(at))` for `at` from `first`, `step` apart, below `end`. The first `ahead` turns are
/// fetched outside any loop, so that their loads can move above the wait, and at `last` if they are past that; then
/// `prepare` runs. Each later turn is fetched as soon as an earlier one's registers are free.
pub fn read_ahead<'k, T>(
    [first, end]: [Val<'k>; 2],
    (step, ahead): (u32, u32),
    last: Val<'k>,
    fetch: impl Fn(Val<'k>) -> Vec<Vec<Val<'k>>>,
    prepare: impl FnOnce() -> T,
    work: impl Fn(&T, Val<'k>, &[Vec<Val<'k>>]),
) -> T {
    let k = first.builder();
    let fetched = Vec::from_iter((0..ahead).map(|turn| fetch((first + turn * step).min(last))));
    let prepared = prepare();
    let hold = |words: &Vec<Val<'k>>| Vec::from_iter(words.iter().map(|&word| k.variable(word)));
    let held = Vec::from_iter(fetched.iter().map(|fetched| Vec::from_iter(fetched.iter().map(hold))));
    k.repeat(first, end, ahead * step, |first| {
        for (turn, held) in (0u32..).zip(&held) {
            let (at, next) = (first + turn * step, first + (turn + ahead) * step);
            let run = || work(&prepared, at, &Vec::from_iter(held.iter().map(|words| values(words))));
            if turn == 0 {
                run()
            } else {
                k.when(at.lt(end), run)
            }
            k.when(next.lt(end), || {
                held.iter().flatten().zip(fetch(next).concat()).for_each(|(held, word)| held.set(word))
            });
        }
    });
    prepared
}
