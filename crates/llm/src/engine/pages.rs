//! Which pages of the cache are in use, and which full ones can be found again by the tokens that lead up to their end.

use std::collections::HashMap;

use lru::LruCache;

/// Positions in a page: enough that one head's keys are a run that memory streams well.
pub const PAGE: usize = 64;

/// Stands for a run of whole pages of tokens from a sequence's start. None is ever given out twice, so a page whose
/// predecessor has been overwritten is not found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Prefix(u64);

impl Prefix {
    /// No tokens yet. Keys that turn by LongRoPE's long frequencies are of no use to other sequences.
    pub fn empty(is_long: bool) -> Prefix {
        Prefix(is_long.into())
    }
}

type Key = (Prefix, [u32; PAGE]);

#[derive(Default)]
struct Page {
    users: usize,
    /// What it is filed under.
    key: Option<Box<Key>>,
}

pub struct Allocator {
    pages: Vec<Page>,
    /// Those that hold nothing.
    free: Vec<u32>,
    /// Those that are filed and have no user, which are overwritten in the order in which they were let go.
    idle: LruCache<u32, ()>,
    filed: HashMap<Key, (u32, Prefix)>,
    prefixes: u64,
}

impl Allocator {
    pub fn new() -> Allocator {
        Allocator {
            pages: Vec::new(),
            free: Vec::new(),
            idle: LruCache::unbounded(),
            filed: HashMap::new(),
            prefixes: 2,
        }
    }

    pub fn len(&self) -> usize {
        self.pages.len()
    }

    /// How many pages [`Allocator::take`] can give.
    pub fn available(&self) -> usize {
        self.free.len() + self.idle.len()
    }

    /// How many of a sequence's pages would be available if it let them go.
    pub fn unshared(&self, pages: &[u32]) -> usize {
        pages.iter().filter(|&&page| self.pages[page as usize].users == 1).count()
    }

    pub fn grow_to(&mut self, pages: usize) {
        self.free.extend((self.len() as u32..pages as u32).rev());
        self.pages.resize_with(pages, Page::default);
    }

    /// A page to write to. One must be available.
    pub fn take(&mut self) -> u32 {
        let page = self.free.pop().or_else(|| Some(self.idle.pop_lru()?.0)).expect("room was made for the step");
        if let Some(key) = self.pages[page as usize].key.take() {
            self.filed.remove(&*key);
        }
        self.pages[page as usize].users = 1;
        page
    }

    pub fn release(&mut self, page: u32) {
        let Page { users, key } = &mut self.pages[page as usize];
        *users -= 1;
        match (*users, key) {
            (0, None) => self.free.push(page),
            (0, Some(_)) => _ = self.idle.put(page, ()),
            _ => {}
        }
    }

    /// Files a full page, unless another holds the same already, and returns the prefix that ends with it.
    pub fn file(&mut self, before: Prefix, tokens: &[u32; PAGE], page: u32) -> Prefix {
        let (_, prefix) = self.filed.entry((before, *tokens)).or_insert_with_key(|key| {
            self.pages[page as usize].key = Some(Box::new(*key));
            self.prefixes += 1;
            (page, Prefix(self.prefixes))
        });
        *prefix
    }

    /// Takes a share of the page that holds these tokens after that prefix. It must not be written to.
    pub fn share(&mut self, before: Prefix, tokens: &[u32; PAGE]) -> Option<(u32, Prefix)> {
        let &(page, prefix) = self.filed.get(&(before, *tokens))?;
        self.idle.pop(&page);
        self.pages[page as usize].users += 1;
        Some((page, prefix))
    }

    /// Makes every page free. None may be in use.
    pub fn clear(&mut self) {
        let pages = self.len();
        *self = Allocator::new();
        self.grow_to(pages);
    }
}

/// A sequence's tokens, and the pages that hold their keys and values.
pub struct Sequence {
    pub tokens: Vec<u32>,
    pub pages: Vec<u32>,
    /// Where its answer starts.
    pub answer: usize,
    /// Whether its keys turn by LongRoPE's long frequencies.
    pub is_long: bool,
    /// How many of its first pages have been filed, and the prefix that they make.
    filed: (usize, Prefix),
}

impl Sequence {
    pub fn new() -> Sequence {
        Sequence { tokens: Vec::new(), pages: Vec::new(), answer: 0, is_long: false, filed: (0, Prefix::empty(false)) }
    }

    /// Lets other sequences find its full pages.
    pub fn publish(&mut self, allocator: &mut Allocator) {
        for (tokens, &page) in self.tokens.as_chunks().0.iter().zip(&self.pages).skip(self.filed.0) {
            self.filed = (self.filed.0 + 1, allocator.file(self.filed.1, tokens, page));
        }
    }

    /// Empties it. Later pages go first, as they are worth nothing without the earlier ones.
    pub fn release(&mut self, allocator: &mut Allocator, is_long: bool) {
        self.publish(allocator);
        self.pages.drain(..).rev().for_each(|page| allocator.release(page));
        self.tokens.clear();
        (self.answer, self.is_long, self.filed) = (0, is_long, (0, Prefix::empty(is_long)));
    }

    /// Starts it anew with as many of these tokens as the cache holds.
    pub fn restart(&mut self, allocator: &mut Allocator, tokens: &[u32], is_long: bool) {
        // Its last page, if that is not full, is its own and is not filed; it can be kept up to where the tokens part.
        let (common, full) = (self.common(tokens, is_long), self.tokens.len() / PAGE);
        let tail = (common > full * PAGE).then(|| self.pages.pop()).flatten();
        self.release(allocator, is_long);
        for tokens in tokens.as_chunks().0 {
            let Some((page, prefix)) = allocator.share(self.filed.1, tokens) else { break };
            self.pages.push(page);
            self.filed = (self.pages.len(), prefix);
        }
        let mut kept = self.pages.len() * PAGE;
        match tail {
            Some(page) if self.pages.len() == full => {
                self.pages.push(page);
                kept = common;
            }
            Some(page) => allocator.release(page),
            None => {}
        }
        self.tokens.extend(&tokens[..kept]);
        self.answer = kept;
    }

    /// How many of these tokens it starts with.
    pub fn common(&self, tokens: &[u32], is_long: bool) -> usize {
        if is_long == self.is_long { self.tokens.iter().zip(tokens).take_while(|(a, b)| a == b).count() } else { 0 }
    }
}
