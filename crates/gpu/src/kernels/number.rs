//! Values of every type that a GPU computes on. The IR has 32 bits, so a 64-bit integer is a pair of u32 words.

use tilewright_graph::{BinaryOp, DType, ReduceOp, UnaryOp};
use tilewright_kernel::{Array, Builder, Val};

use super::Frame;

const TWO_TO_32: f32 = 4_294_967_296.0;

/// A value of a computed type.
#[derive(Clone, Copy)]
pub enum Number<'k> {
    Word(Val<'k>),
    Pair(Pair<'k>),
}

/// A u64 or i64.
#[derive(Clone, Copy)]
pub struct Pair<'k> {
    low: Val<'k>,
    high: Val<'k>,
    signed: bool,
}

/// The type in which a buffer of `dtype` is declared.
pub fn declared(dtype: DType) -> DType {
    if dtype.words() == 2 { DType::U32 } else { dtype }
}

impl<'k> Number<'k> {
    /// The inverse of [`Number::words`]. Words of any 32-bit type will do.
    pub fn of(dtype: DType, words: &[Val<'k>]) -> Self {
        match *words {
            [low, high] => Number::Pair(Pair {
                low: low.bitcast(DType::U32),
                high: high.bitcast(DType::U32),
                signed: dtype.is_signed(),
            }),
            _ => Number::Word(words[0].bitcast(dtype.computed())),
        }
    }

    /// A constant, each of whose words `make` turns into a value of the given type.
    pub fn constant(dtype: DType, bits: u64, make: impl Fn(DType, u32) -> Val<'k>) -> Self {
        let words: Vec<_> = (0..dtype.words()).map(|i| make(declared(dtype), (bits >> (32 * i)) as u32)).collect();
        Number::of(dtype, &words)
    }

    pub fn identity(k: &'k Builder, op: ReduceOp, dtype: DType) -> Self {
        Number::constant(dtype, op.identity(dtype), |dtype, word| k.constant(dtype, word))
    }

    pub fn dtype(self) -> DType {
        match self {
            Number::Word(word) => word.dtype(),
            Number::Pair(Pair { signed: true, .. }) => DType::I64,
            Number::Pair(_) => DType::U64,
        }
    }

    /// Low word first.
    pub fn words(self) -> Vec<Val<'k>> {
        match self {
            Number::Word(word) => vec![word],
            Number::Pair(pair) => vec![pair.low, pair.high],
        }
    }

    /// The value, which has at most 32 bits.
    pub fn word(self) -> Val<'k> {
        let Number::Word(word) = self else { unreachable!("a 64-bit value is not one word") };
        word
    }

    /// This value where the condition holds, else the other.
    pub fn or_else(self, condition: Val<'k>, other: Self) -> Self {
        match (self, other) {
            (Number::Pair(a), Number::Pair(b)) => Number::Pair(a.or_else(condition, b)),
            _ => Number::Word(condition.select(self.word(), other.word())),
        }
    }

    pub fn binary(self, op: BinaryOp, other: Self) -> Self {
        let (Number::Pair(a), Number::Pair(b)) = (self, other) else {
            return Number::Word(self.word().binary(op, other.word()));
        };
        Number::Pair(match op {
            BinaryOp::Lt => return Number::Word(a.lt(b)),
            BinaryOp::Eq => return Number::Word(a.low.equals(b.low) & a.high.equals(b.high)),
            BinaryOp::Add => a.with(a.low + b.low, a.high + b.high + (a.low + b.low).lt(a.low).cast(DType::U32)),
            BinaryOp::Sub => a.minus(b),
            BinaryOp::Mul => {
                a.with(a.low * b.low, a.low.binary(BinaryOp::MulHigh, b.low) + a.low * b.high + a.high * b.low)
            }
            BinaryOp::Div => a.magnitude().quotient(b.magnitude()).negated(a.is_negative() ^ b.is_negative()),
            BinaryOp::Max => b.or_else(a.lt(b), a),
            BinaryOp::Min => a.or_else(a.lt(b), b),
            BinaryOp::And | BinaryOp::Or | BinaryOp::Xor => a.with(a.low.binary(op, b.low), a.high.binary(op, b.high)),
            BinaryOp::Shl => a.shifted_left(b.low),
            BinaryOp::Shr => a.shifted_right(b.low),
            BinaryOp::MulHigh => unreachable!("only u32 has a high product"),
        })
    }

    /// Converts as [`tilewright_graph::cast`] does.
    pub fn cast(self, to: DType) -> Self {
        match self {
            Number::Word(word) if to.words() == 1 => Number::Word(word.cast(to)),
            Number::Word(word) if word.dtype().is_float() => Number::Pair(Pair::from_float(word, to.is_signed())),
            Number::Word(word) if word.dtype().is_signed() => {
                Number::of(to, &[word, word >> word.builder().constant(DType::I32, 31)])
            }
            Number::Word(word) => Number::of(to, &[word.cast(DType::U32), word.builder().uint(0)]),
            Number::Pair(_) if to.words() == 2 => Number::of(to, &self.words()),
            Number::Pair(pair) if to.is_float() => Number::Word(pair.to_float().cast(to)),
            Number::Pair(pair) if to == DType::Bool => Number::Word((pair.low | pair.high).cast(to)),
            Number::Pair(pair) => Number::Word(pair.low.cast(to)),
        }
    }

    /// Joins a power of two of values as a tree.
    pub fn fold(op: ReduceOp, values: &[Self]) -> Self {
        match values.split_at(values.len() / 2) {
            ([], _) => values[0],
            (left, right) => Number::fold(op, left).binary(op.join(), Number::fold(op, right)),
        }
    }

    /// The fold over the team's earlier members, and over all of them: see [`Builder::scan`].
    pub fn scan(self, op: ReduceOp, team: u32, spacing: u32) -> [Self; 2] {
        let (k, dtype) = (self.words()[0].builder(), self.dtype());
        let join = |a: &[Val<'k>], b: &[Val<'k>]| Number::of(dtype, a).binary(op.join(), Number::of(dtype, b)).words();
        k.scan(team, spacing, self.words(), &Number::identity(k, op, dtype).words(), join)
            .map(|words| Number::of(dtype, &words))
    }
}

impl<'k> Pair<'k> {
    fn with(self, low: Val<'k>, high: Val<'k>) -> Self {
        Pair { low, high, ..self }
    }

    fn or_else(self, condition: Val<'k>, other: Self) -> Self {
        self.with(condition.select(self.low, other.low), condition.select(self.high, other.high))
    }

    /// The high word, with the sign if there is one.
    fn top(self) -> Val<'k> {
        self.high.bitcast(if self.signed { DType::I32 } else { DType::U32 })
    }

    fn lt(self, other: Self) -> Val<'k> {
        self.top().lt(other.top()) | self.high.equals(other.high) & self.low.lt(other.low)
    }

    fn minus(self, other: Self) -> Self {
        self.with(self.low - other.low, self.high - other.high - self.low.lt(other.low).cast(DType::U32))
    }

    fn is_negative(self) -> Val<'k> {
        (self.high & (u32::from(self.signed) << 31)).equals(1 << 31)
    }

    fn negated(self, condition: Val<'k>) -> Self {
        let zero = self.low.builder().uint(0);
        self.with(zero, zero).minus(self).or_else(condition, self)
    }

    /// To be read as unsigned.
    fn magnitude(self) -> Self {
        self.negated(self.is_negative())
    }

    // Words shift modulo 32. Bits that cross between them move in two steps, so that a shift by zero moves none.
    fn shifted_left(self, by: Val<'k>) -> Self {
        let (low, crossing) = (self.low << by, self.low >> 1 >> (by ^ 31));
        self.with(low, (self.high << by) | crossing).or_else((by & 32).equals(0), self.with(by.builder().uint(0), low))
    }

    fn shifted_right(self, by: Val<'k>) -> Self {
        let high = (self.top() >> by.bitcast(self.top().dtype())).bitcast(DType::U32);
        let near = self.with((self.low >> by) | (self.high << 1 << (by ^ 31)), high);
        near.or_else((by & 32).equals(0), self.with(high, self.is_negative().select(u32::MAX, 0)))
    }

    /// Divides as unsigned: in one instruction if both fit a word, else bit by bit.
    fn quotient(self, divisor: Self) -> Self {
        let (k, divisor) = (self.low.builder(), Pair { signed: false, ..divisor });
        let is_short = (self.high | divisor.high).equals(0);
        let first = is_short.select(self.low / divisor.low.max(1), self.low);
        // The dividend leaves these four words' lower half at the top while the quotient enters at the bottom.
        let state = [first, self.high, k.uint(0), k.uint(0)].map(|word| k.variable(word));
        k.repeat(0, is_short.select(0, 64), 1, |_| {
            let old = state.map(|word| word.get());
            let moved = |i: usize| (old[i] << 1) | (old[i - 1] >> 31);
            let rest = divisor.with(moved(2), moved(3));
            let fits = !rest.lt(divisor);
            let rest = rest.minus(divisor).or_else(fits, rest);
            let new = [(old[0] << 1) | fits.cast(DType::U32), moved(1), rest.low, rest.high];
            state.iter().zip(new).for_each(|(word, value)| word.set(value));
        });
        self.with(state[0].get(), state[1].get())
    }

    /// Rounds once: the top 31 or 32 bits are converted, the lowest of them set if any below it is.
    fn to_float(self) -> Val<'k> {
        let size = Pair { signed: false, ..self.magnitude() };
        let shift = ((size.high.cast(DType::F32).bitcast(DType::U32) >> 23).max(126) - 126).min(32);
        let top = size.shifted_right(shift);
        let is_inexact = !top.shifted_left(shift).low.equals(size.low);
        let scale = ((shift + 127) << 23).bitcast(DType::F32);
        let float = (top.low | is_inexact.cast(DType::U32)).cast(DType::F32) * scale;
        self.is_negative().select(float.unary(UnaryOp::Neg), float)
    }

    fn from_float(x: Val<'k>, signed: bool) -> Self {
        let k = x.builder();
        let size = if signed { x.unary(UnaryOp::Abs) } else { x };
        let high = (size * TWO_TO_32.recip()).cast(DType::U32);
        let low = high.cast(DType::F32).mul_add(k.float(-TWO_TO_32), size).cast(DType::U32);
        let is_negative = if signed { x.lt(0.0) } else { k.constant(DType::Bool, 0) };
        let exact = Pair { low, high, signed }.negated(is_negative);
        let highest = u32::MAX >> u32::from(signed);
        let limit = exact.with(is_negative.select(0, u32::MAX), is_negative.select(1 << 31, highest));
        limit.or_else(k.float((highest as f32 * TWO_TO_32).next_down()).lt(size), exact)
    }
}

/// A mutable [`Number`].
pub struct Accumulator<'k> {
    dtype: DType,
    words: Vec<tilewright_kernel::Variable<'k>>,
}

impl<'k> Accumulator<'k> {
    pub fn new(initial: Number<'k>) -> Self {
        let words = initial.words().into_iter().map(|word| word.builder().variable(word)).collect();
        Accumulator { dtype: initial.dtype(), words }
    }

    pub fn get(&self) -> Number<'k> {
        Number::of(self.dtype, &self.words.iter().map(|word| word.get()).collect::<Vec<_>>())
    }

    pub fn set(&self, value: Number<'k>) {
        self.words.iter().zip(value.words()).for_each(|(word, value)| word.set(value));
    }
}

/// An array of elements of any type.
#[derive(Clone, Copy)]
pub struct Elements<'k> {
    /// Of the [`declared`] type, or of any 32-bit type for elements of 32 bits and more.
    pub array: Array<'k>,
    pub dtype: DType,
}

impl<'k> Elements<'k> {
    /// One of the step's outputs.
    pub fn output(f: &Frame<'k>, index: usize, dtype: DType) -> Self {
        Elements { array: f.output(index, declared(dtype)), dtype }
    }

    /// See [`Array::load`].
    pub fn load(self, index: Val<'k>, count: u32, guard: Option<Val<'k>>) -> Vec<Number<'k>> {
        let each = self.dtype.words();
        let words = self.array.load(index * each as u32, count * each as u32, guard);
        words.chunks(each).map(|words| Number::of(self.dtype, words)).collect()
    }

    /// See [`Array::store`].
    pub fn store(self, index: Val<'k>, values: &[Number<'k>], guard: Option<Val<'k>>) {
        let words: Vec<_> = values.iter().flat_map(|value| value.words()).collect();
        self.array.store(index * self.dtype.words() as u32, &words, guard);
    }
}
