//! Finding where the time of a model goes.

use std::cell::RefCell;

use tilewright_graph::{Result, Timed};

thread_local! {
    /// What has been timed on this thread, while [`profile`] runs.
    static TIMED: RefCell<Option<Vec<Timed>>> = const { RefCell::new(None) };
}

/// Does `work`, and times each kernel of the models and programs that it runs on this thread, in their order.
///
/// Each plan is run many more times for that, on the same inputs. On a GPU a kernel's time is what it adds to the
/// kernels before it, so overlap and caches count as they do in a real run. Where that would take long, each is timed on
/// its own.
///
/// ```
/// use tilewright_tensor::{DType, Device, Program, Tensor, profile};
///
/// let x = Tensor::placeholder(DType::F32, [3]);
/// let mut program = Program::new(&Device::cpu()?, &[&x], &[&x.exp()])?;
/// let (result, timed) = profile(|| program.run(&[&[0; 12]], &mut [&mut [0; 12]]));
/// assert_eq!((result?, timed.len(), timed[0].step.as_str()), ((), 1, "map [3]"));
/// # Ok::<(), tilewright_tensor::Error>(())
/// ```
pub fn profile<T>(work: impl FnOnce() -> T) -> (T, Vec<Timed>) {
    /// Puts the outer list back, also after a panic.
    struct Outer(Option<Vec<Timed>>);
    impl Drop for Outer {
        fn drop(&mut self) {
            TIMED.set(self.0.take());
        }
    }
    let _outer = Outer(TIMED.replace(Some(Vec::new())));
    (work(), TIMED.take().unwrap_or_default())
}

/// Adds a plan's times to the profile, if one is being taken.
pub(crate) fn note(time: impl FnOnce() -> Result<Vec<Timed>>) -> Result<()> {
    if TIMED.with_borrow(Option::is_some) {
        let timed = time()?;
        TIMED.with_borrow_mut(|all| all.get_or_insert_default().extend(timed));
    }
    Ok(())
}
