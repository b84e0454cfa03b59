use std::collections::VecDeque;
use std::panic::resume_unwind;
use std::thread::{self, ScopedJoinHandle};

/// Does `work` on up to `at_once` items at a time, each on a thread of its own, and gives `take` the results in order.
/// While one photo is in the model, others are then decoded, scaled or drawn. An error from `take` ends it.
///
/// ```
/// let mut squares = Vec::new();
/// tilewright_tasks::overlap(1..=4, 3, |n| n * n, |square| Ok::<_, ()>(squares.push(square))).unwrap();
/// assert_eq!(squares, [1, 4, 9, 16]);
/// ```
pub fn overlap<T: Send, R: Send, E>(
    items: impl IntoIterator<Item = T>,
    at_once: usize,
    work: impl Fn(T) -> R + Sync,
    mut take: impl FnMut(R) -> Result<(), E>,
) -> Result<(), E> {
    let work = &work;
    thread::scope(|scope| {
        let mut finish = |job: ScopedJoinHandle<R>| take(job.join().unwrap_or_else(|panic| resume_unwind(panic)));
        let mut running = VecDeque::new();
        for item in items {
            running.push_back(scope.spawn(move || work(item)));
            while running.len() >= at_once.max(1) || running.front().is_some_and(ScopedJoinHandle::is_finished) {
                running.pop_front().map_or(Ok(()), &mut finish)?;
            }
        }
        running.into_iter().try_for_each(finish)
    })
}
