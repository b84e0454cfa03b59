//! Every op of the front end beside the Python expression that means the same. `cases` runs them on each device against
//! the reference, and `numpy` has `checks/op_parity.py` evaluate the expressions.
//!
//! Each element is held to its own size, or, if the expression starts with `~`, also to that of the typical element.

use DType::{Bool, F32, F64, I64, U32, U64};
use tilewright_tensor::{DType, Device, INFER, Keep, Pairing, Rope, RopeOptions, Tensor};

pub type Case = (&'static str, Tensor);

/// The tensors that the expressions name. All but the indices have one type.
pub struct Inputs {
    dtype: DType,
    /// Special values, as a column and as a row.
    a: Tensor,
    b: Tensor,
    /// A row of those and of very small and large ones.
    u: Tensor,
    /// `[3, 5, 7]`, a strided view.
    x: Tensor,
    /// `[5, 7]`.
    y: Tensor,
    /// `[3, 5, 7]` with ties and special values.
    p: Tensor,
    /// `[2, 1031]`.
    r: Tensor,
    /// `[2, 0, 3]`.
    e: Tensor,
    /// i32 `[3, 2, 7]` and i64 `[2, 2]`, from -5 to 4.
    i: Tensor,
    j: Tensor,
}

impl Inputs {
    pub fn new(dtype: DType) -> Inputs {
        let stored = |x: Tensor| x.cast(dtype).to(&Device::cpu().unwrap()).unwrap();
        let random = |shape: &[usize], seed| match dtype {
            Bool => stored(Tensor::integers(0..2, shape, seed)),
            _ if dtype.is_float() => stored(Tensor::uniform(shape, seed) * 2.0 - 0.5),
            _ => stored(Tensor::integers(if dtype.is_signed() { -20 } else { 0 }..100, shape, seed)),
        };
        let (b, u) = if dtype.is_float() {
            let (inf, third) = (f64::INFINITY, 1.0 / 3.0);
            let b = vec![
                0.0,
                -0.0,
                1.0,
                -1.0,
                2.0,
                -2.5,
                0.5,
                third,
                0.1,
                -0.7,
                7.0,
                80.0,
                -200.0,
                6e4,
                inf,
                -inf,
                f64::NAN,
            ];
            let u = [&b[..], &[1e-20, -1e-6, 3e-4, 1.5, -0.5, -9.0, 20.0, 3e9, -1e30]].concat();
            (stored(b.into()), stored(u.into()))
        } else {
            // From halves, since the reference rounds inputs beyond 2⁵³.
            let top = 1i64.wrapping_shl(8 * dtype.size() as u32 - 1);
            let values = [0, 1, 2, 3, -1, -2, -7, 5, 33, 100, top, top.wrapping_sub(1), top + 1, top / 3];
            let halves = Tensor::from(values.map(|value| [value as u32, (value >> 32) as u32])).cast(U64);
            let b = (halves.slice(1, 0) | (halves.slice(1, 1) << 32)).cast(dtype);
            let b = if dtype.words() == 2 { b } else { stored(b) };
            (b.clone(), b)
        };
        let indices = |x: Tensor| x.to(&Device::cpu().unwrap()).unwrap();
        Inputs {
            dtype,
            a: b.unsqueeze(1),
            x: random(&[7, 3, 11], 1).slice_by(2, 1.., 2).permute([1, 2, 0]),
            y: random(&[5, 7], 2),
            p: b.take(&indices(Tensor::integers(0..b.count() as u32, [3, 5, 7], 3))),
            r: random(&[2, 1031], 4),
            e: random(&[2, 0, 3], 5),
            i: indices(Tensor::integers(-5..5, [3, 2, 7], 6)),
            j: Tensor::from([[4i64, -5], [-1, 2]]),
            b,
            u,
        }
    }

    pub fn named(&self) -> Vec<Case> {
        let Inputs { a, b, u, x, y, p, r, e, i, j, .. } = self;
        let names = ["a", "b", "u", "x", "y", "p", "r", "e", "i", "j"];
        names.into_iter().zip([a, b, u, x, y, p, r, e, i, j].map(Tensor::clone)).collect()
    }

    pub fn cases(&self) -> Vec<Case> {
        let mut cases = [self.shapes(), self.indexing(), self.logic(), self.folds()].concat();
        if self.dtype != Bool {
            cases.extend([self.arithmetic(), self.sums()].concat());
            cases.extend(if self.dtype.is_float() { [self.floats(), self.layers()].concat() } else { self.integers() });
            cases.extend(crate::torch_images::cases(&self.x, &self.r));
        }
        cases
    }

    fn shapes(&self) -> Vec<Case> {
        let &Inputs { dtype, ref x, ref y, ref p, ref e, ref j, .. } = self;
        vec![
            ("np.zeros((2, 3), x.dtype)", Tensor::zeros(dtype, [2, 3])),
            ("np.ones((), x.dtype)", Tensor::ones(dtype, [])),
            ("np.full_like(y, 3)", y.full_like(3)),
            ("np.eye(3, dtype=x.dtype)", Tensor::eye(dtype, 3)),
            ("np.eye(5, dtype=x.dtype)[j]", j.one_hot(dtype, 5)),
            ("np.tril(p, 1)", p.tril(1)),
            ("np.triu(x, -2)", x.triu(-2)),
            ("x.reshape(5, -1, 3)", x.reshape([5, INFER, 3])),
            ("np.moveaxis(x, 0, -1).reshape(5, 21)", x.move_axis(0, -1).flatten(1, -1)),
            ("x.swapaxes(0, 2)[:, None]", x.transpose(0, 2).unsqueeze(-3)),
            ("x[:1, 2:3].squeeze()", x.at((..1, 2..=2)).squeeze(..)),
            ("x[-1, 1:, :-2]", x.at((-1, 1.., ..-2))),
            ("x[..., 1::4]", x.slice_by(-1, 1.., 4)),
            ("x[:, 3:0:-2]", x.slice_by(1, 1..4, -2)),
            ("x[:, 3:3]", x.slice_by(1, 3..3, -1)),
            ("np.flip(p, (0, 2))", p.flip([0, -1])),
            ("np.broadcast_to(y[:, :1], (2, 5, 3))", y.slice(1, ..1).broadcast([2, 5, 3])),
            ("np.repeat(x, 2, 1)", x.repeat(1, 2)),
            ("np.tile(y, (1, 3))", y.tile(-1, 3)),
            ("np.concatenate([x, y[None], x[:0], p], 0)", Tensor::concat(&[x, &y.unsqueeze(0), &x.at(..0), p], 0)),
            ("np.concatenate([x[..., :1], p], -1)", Tensor::concat(&[&x.slice(-1, ..1), p], -1)),
            ("np.concatenate([e, e], 1)", Tensor::concat(&[e, e], 1)),
            ("np.stack([y, x[1]], -1)", Tensor::stack(&[y, &x.at(1)], -1)),
            ("np.stack([y[0, 0], y[1, 1]])", Tensor::stack(&[y.at((0, 0)), y.at((1, 1))], 0)),
            ("np.split(x, [2, 6], 2)[1]", x.split(2, [2, 4, 1])[1].clone()),
            ("np.array_split(x, 3, 1)[1]", x.chunk::<3>(1)[1].clone()),
            ("np.pad(y, ((1, 0), (2, 3)), constant_values=7)", y.pad(0, [1, 0], 7).pad(1, [2, 3], 7)),
            ("np.pad(e, ((0, 0), (1, 1), (0, 0)))", e.pad(1, [1, 1], 0)),
            ("np.pad(y, ((2, 1), (0, 0)), 'edge')", y.pad_edge(0, [2, 1])),
            ("np.pad(y, ((0, 0), (6, 2)), 'reflect')", y.pad_reflect(1, [6, 2])),
            ("np.roll(x, -9, 2)", x.roll(2, -9)),
        ]
    }

    fn indexing(&self) -> Vec<Case> {
        let Inputs { x, y, p, r, e, i, j, .. } = self;
        let ((top, places), small) = (p.top_k(1, 3), i.cast(DType::I8));
        vec![
            ("y[j]", y.take(j)),
            ("y[j[1, 0]]", y.take(&j.at((1, 0)))),
            ("y[abs(j) % 5]", y.take(&(j.abs() % 5).cast(DType::U8))),
            ("x[:, j]", x.take_axis(1, j)),
            ("x[..., i]", x.take_axis(-1, &small)),
            ("x[:, j[:0]]", x.take_axis(1, &j.at(..0))),
            ("np.take_along_axis(x, i, 1)", x.gather(1, i)),
            ("np.take_along_axis(y[None], i[:, :1], 1)", y.unsqueeze(0).gather(1, &i.slice(1, ..1))),
            ("np.take_along_axis(x, i[:, :1, :3], 2)", x.gather(2, &small.at((.., ..1, ..3)))),
            ("scatter(x, 1, i, p[:, :2])", x.scatter(1, i, p.slice(1, ..2))),
            ("scatter(y, 1, i[0, :1], 1)", y.scatter(-1, &i.at((0, ..1)), 1)),
            ("scatter(x, 1, i[:, :0], 1)", x.scatter(1, &i.slice(1, ..0), 1)),
            ("np.sort(p, 1)", p.sort(1)),
            ("np.sort(e, 1)", e.sort(1)),
            ("np.argsort(p, -1, kind='stable')", p.argsort(-1)),
            ("np.argsort(r, -1, kind='stable')", r.argsort(-1)),
            ("np.flip(np.sort(p, 1), 1)[:, :3]", top),
            ("descending(p, 1)[:, :3]", places),
            ("descending(r, 1)[:, :50]", r.top_k(-1, 50).1),
            ("x[:0]", x.top_k(0, 0).0),
        ]
    }

    fn logic(&self) -> Vec<Case> {
        let Inputs { a, b, u, x, y, .. } = self;
        vec![
            ("np.stack([a < b, a <= b, a > b])", Tensor::stack(&[a.lt(b), a.le(b), a.gt(b)], 0)),
            ("np.stack([a >= b, a == b, a != b])", Tensor::stack(&[a.ge(b), a.equals(b), a.not_equals(b)], 0)),
            ("np.stack([b > -1, b <= 300, b == 2])", Tensor::stack(&[b.gt(-1), b.le(300), b.equals(2)], 0)),
            ("np.where(a, b, a)", a.select(b, a)),
            ("np.where((x > y) & ~(y > 1) | (x == 0), x, y)", (x.gt(y) & !y.gt(1) | x.equals(0)).select(x, y)),
            ("np.stack([np.isnan(u), np.isinf(u)])", Tensor::stack(&[u.is_nan(), u.is_infinite()], 0)),
            ("np.isfinite(u)", u.is_finite()),
            ("np.maximum(a, b)", a.maximum(b)),
            ("np.minimum(a, b)", a.minimum(b)),
            ("a + b", a + b),
            ("a * b", a * b),
            ("a / b", a / b),
            ("abs(u)", u.abs()),
            ("u.astype(float)", u.cast(F32)),
            ("abs(x).astype(np.int64)", x.abs().cast(I64)),
        ]
    }

    fn folds(&self) -> Vec<Case> {
        let Inputs { x, p, r, e, .. } = self;
        vec![
            ("~x.sum((0, 2), keepdims=True)", x.sum(Keep([0, -1]))),
            ("~r.sum()", r.sum(..)),
            ("e.sum(1)", e.sum(1)),
            ("e.prod((1, 2))", e.prod([1, 2])),
            ("x[0, 0, 0].sum()", x.at((0, 0, 0)).sum(..)),
            ("x.prod(1)", x.prod(1)),
            ("p.max(0)", p.max(0)),
            ("p.min(-1, keepdims=True)", p.min(Keep(-1))),
            ("r.max()", r.max(..)),
            ("np.stack([p.any(0), p.all(0)])", Tensor::stack(&[p.any(0), p.all(0)], 0)),
            ("np.stack([e.any(1), e.all(1)])", Tensor::stack(&[e.any(1), e.all(1)], 0)),
            ("p.argmax(1)", p.argmax(1)),
            ("p.argmin(-1, keepdims=True)", p.argmin(Keep(-1))),
            ("r.argmin()", r.argmin(..)),
            ("~x.mean((0, 1))", x.mean([0, 1])),
            ("~r.var(1)", r.var(1, 0)),
            ("~x.std(1, ddof=1, keepdims=True)", x.std(Keep(1), 1)),
            ("~x.cumsum(1)", x.cumsum(1)),
            ("~r.cumsum(1)", r.cumsum(-1)),
            ("e.cumsum(1)", e.cumsum(1)),
            ("x.cumprod(0)", x.cumprod(0)),
        ]
    }

    fn arithmetic(&self) -> Vec<Case> {
        let &Inputs { dtype, ref a, ref b, ref u, ref x, ref y, .. } = self;
        vec![
            ("a - b", a - b),
            ("-u", -u),
            ("5 - x", 5 - x),
            ("x * 0.3", x * 0.3),
            ("a // b", a.floor_div(b)),
            ("a % b", a % b),
            ("np.sign(u)", u.sign()),
            ("np.maximum(u, 0)", u.relu()),
            ("np.clip(x, y, 1)", x.clamp(y, 1)),
            ("np.stack([np.floor(u), np.ceil(u)])", Tensor::stack(&[u.floor(), u.ceil()], 0)),
            ("np.stack([np.round(u), np.trunc(u)])", Tensor::stack(&[u.round(), u.trunc()], 0)),
            ("np.stack([b**0, b**2, b**3])", Tensor::stack(&[b.pow(0), b.pow(2), b.pow(3)], 0)),
            ("np.sqrt(u.astype(float))", u.sqrt()),
            ("np.arange(100, 3, -7).astype(x.dtype)", Tensor::range(dtype, 100, 3, -7)),
            ("~scatter(x, 1, i, y[:2], add=True)", x.scatter_add(1, &self.i, y.at(..2))),
        ]
    }

    fn sums(&self) -> Vec<Case> {
        let Inputs { x, y, e, .. } = self;
        let square = x.slice(-1, ..5);
        vec![
            ("~np.einsum('bij,kj->kbi', x, y)", Tensor::einsum("bij,kj->kbi", &[x, y])),
            ("~np.einsum('...j,...j', x, y)", Tensor::einsum("...j, ...j", &[x, y])),
            ("~np.einsum('aij,bik', x, x[:2])", Tensor::einsum("aij,bik", &[x, &x.at(..2)])),
            ("~np.einsum('bij,ik,ck->jc', x, y, y)", Tensor::einsum("bij,ik,ck->jc", &[x, y, y])),
            ("~np.einsum('bij,ij->bj', x[:, :1], y)", Tensor::einsum("bij,ij->bj", &[&x.slice(1, ..1), y])),
            ("np.einsum('i,j', y[0], y[:, 1])", Tensor::einsum("i,j", &[y.at(0), y.slice(1, 1)])),
            ("np.einsum('...ii->i...', x[..., :5])", Tensor::einsum("...ii->i...", &[&square])),
            ("~np.einsum('iji->', x[..., :3])", Tensor::einsum("iji->", &[x.slice(-1, ..3)])),
            ("np.einsum('aki,akj->aij', e, e)", Tensor::einsum("aki,akj->aij", &[e, e])),
            ("~x @ y.T", x.matmul(&y.transpose(0, 1))),
        ]
    }

    fn integers(&self) -> Vec<Case> {
        let &Inputs { dtype, ref a, ref b, ref i, .. } = self;
        let shift = Tensor::range(dtype, 0, 8 * dtype.size(), 3);
        let twin = DType::ALL.into_iter().find(|t| t.is_integer() && t.size() == dtype.size() && *t != dtype).unwrap();
        vec![
            ("a & b | a ^ ~b", (a & b) | (a ^ !b)),
            ("a << np.arange(0, 8 * a.itemsize, 3).astype(a.dtype)", a << &shift),
            ("a >> np.arange(0, 8 * a.itemsize, 3).astype(a.dtype)", a >> &shift),
            ("a ** (b & 63)", a.pow(b & 63)),
            ("b.view(('u' if b.dtype.kind == 'i' else 'i') + str(b.itemsize))", b.bitcast(twin)),
            ("a < i[0, 0]", a.lt(i.at((0, 0)))),
            ("i[0, 0] <= a", i.at((0, 0)).le(a)),
        ]
    }

    fn floats(&self) -> Vec<Case> {
        let &Inputs { dtype, ref b, ref u, ref x, .. } = self;
        // The error of a general power grows with the logarithm of its result.
        let tame = Tensor::concat(&[b.at(..10), b.at(-3..), -b.at(4..5), b.at(4..5) + 1], 0);
        vec![
            ("np.exp(u)", u.exp()),
            ("np.log(u)", u.log()),
            ("np.log2(u)", u.log2()),
            ("np.log1p(u)", u.log1p()),
            ("np.expm1(u)", u.expm1()),
            ("1 / u", u.recip()),
            ("1 / np.sqrt(u)", u.rsqrt()),
            ("np.sin(u)", u.sin()),
            ("np.cos(u)", u.cos()),
            ("np.tan(u)", u.tan()),
            ("np.tanh(u)", u.tanh()),
            ("pt(torch.erf, u)", u.erf()),
            ("pt(torch.sigmoid, u)", u.sigmoid()),
            ("pt(F.silu, u)", u.silu()),
            ("np.logaddexp(u, 0)", u.softplus()),
            ("~pt(F.gelu, x * -4)", (x * -4).gelu()),
            ("~pt(F.gelu, x * -4, approximate='tanh')", (x * -4).gelu_tanh()),
            ("(t := np.r_[b[:10], b[-3:], -2, 3])[:, None] ** t", tame.unsqueeze(1).pow(&tame)),
            ("np.stack([x**-2, x**0.5, x**-0.5, x**1.5])", Tensor::stack(&[-2.0, 0.5, -0.5, 1.5].map(|n| x.pow(n)), 0)),
            ("~np.linspace(-1, 2.5, 9)", Tensor::linspace(dtype, -1.0, 2.5, 9)),
            ("~np.arange(0.5, -1, -0.2)", Tensor::range(dtype, 0.5, -1, -0.2)),
        ]
    }

    fn layers(&self) -> Vec<Case> {
        let &Inputs { dtype, ref x, ref y, ref p, ref r, ref e, .. } = self;
        // Angles are f32 whatever the type.
        let rope = |x: &Tensor, dims, options, offset: Tensor| {
            Rope::new(dims, options).forward(&if dtype == F64 { x.cast(F32) } else { x.clone() }, offset)
        };
        let (even, plain) = (x.slice(-1, ..6), RopeOptions::default());
        let other = RopeOptions { pairing: Pairing::Adjacent, base: 500.0, scale: 0.25 };
        vec![
            ("pt(torch.softmax, x, 1)", x.softmax(1)),
            ("pt(torch.softmax, r, -1)", r.softmax(-1)),
            ("~pt(torch.softmax, p, 0)", p.softmax(0)),
            ("pt(torch.softmax, e, 1)", e.softmax(1)),
            ("pt(torch.log_softmax, x, -1)", x.log_softmax(-1)),
            ("~pt(torch.logsumexp, p, 0)", p.logsumexp(0)),
            ("pt(torch.logsumexp, r, (0, 1), True)", r.logsumexp(Keep(..))),
            ("pt(F.rms_norm, x, (7,), y[0], 0.25)", x.rms_norm(y.at(0), 0.25)),
            ("~pt(F.layer_norm, x, (7,), y[0], y[1], 0.25)", x.layer_norm(y.at(0), y.at(1), 0.25)),
            ("~pt(F.layer_norm, r, (1031,), eps=0)", r.layer_norm(1, 0, 0.0)),
            ("~rope(x[..., :6], 6, 10000, 1, 0)", rope(&even, 6, plain, Tensor::zeros(U32, []))),
            ("~rope(y[:, :6], 6, 500, 0.25, 3, adjacent=True)", rope(&y.slice(1, ..6), 6, other, Tensor::scalar(3))),
            ("~rope(x, 4, 10000, 1, np.array([[0], [7], [2]]))", rope(x, 4, plain, Tensor::from([[0], [7], [2]]))),
            ("~rope(x, 2, 500, 0.25, 9, adjacent=True)", rope(x, 2, other, Tensor::scalar(9u8))),
        ]
    }
}
