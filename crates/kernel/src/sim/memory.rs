use rustc_hash::FxHashMap;

/// Bytes that know whether they have been written.
pub struct Cells {
    bytes: Vec<u8>,
    written: Vec<u8>,
}

impl Cells {
    pub(super) fn new(len: usize) -> Option<Cells> {
        let zeroed = || bytemuck::try_zeroed_vec(len).ok();
        Some(Cells { bytes: zeroed()?, written: zeroed()? })
    }

    pub(super) fn clear(&mut self) {
        self.bytes.fill(0);
        self.written.fill(1);
    }

    pub(super) fn forget(&mut self, range: std::ops::Range<usize>) {
        self.written[range].fill(0);
    }

    pub(super) fn write(&mut self, at: usize, bytes: &[u8]) {
        self.bytes[at..][..bytes.len()].copy_from_slice(bytes);
        self.written[at..][..bytes.len()].fill(1);
    }

    pub(super) fn read(&self, at: usize, len: usize) -> Option<&[u8]> {
        self.written[at..][..len].iter().all(|&written| written != 0).then(|| &self.bytes[at..][..len])
    }
}

/// Who has touched each element of an array since the last barrier that orders it.
#[derive(Default)]
pub(super) struct Races {
    elements: FxHashMap<usize, Touch>,
}

struct Touch {
    /// The one thread that has touched it, or `None` once several have read it.
    thread: Option<u64>,
    written: bool,
}

impl Races {
    pub fn clear(&mut self) {
        self.elements.clear();
    }

    /// Records an access and returns whether it races with an earlier one.
    pub fn touch(&mut self, element: usize, thread: u64, is_write: bool) -> bool {
        let touch = self.elements.entry(element).or_insert(Touch { thread: Some(thread), written: false });
        touch.written |= is_write;
        touch.thread = touch.thread.filter(|&owner| owner == thread);
        touch.written && touch.thread.is_none()
    }
}
