//! The front end: values worked out by hand, and errors.

use tilewright_tensor::{DType, Device, DeviceName, INFER, Keep, Pages, Program, Rope, RopeOptions, Rotation, Tensor};

use crate::compare::{error, floats, values, words};

#[test]
fn a_mistake_is_reported_at_its_line_by_all_that_follows() {
    let (wrong, line) = (floats(&[1.0; 3]) + floats(&[1.0; 4]), line!());
    let message = error(wrong.exp().sum(0).reshape([1, 1]).matmul(&floats(&[1.0]).reshape([1, 1])));
    assert!(message.starts_with("cannot broadcast [Tensor(f32[3]), Tensor(f32[4])] to one shape"), "{message}");
    assert!(message.contains(&format!("api.rs:{line}:")), "{message}");
}

#[test]
fn bad_arguments_are_errors_that_name_the_cause() {
    let x = floats(&[1.0; 6]).reshape([2, 3]);
    #[allow(clippy::reversed_empty_ranges)]
    let cases = [
        (x.reshape([4]), "cannot reshape f32[2, 3] to [4]"),
        (x.reshape([usize::MAX, 2]), "too many elements"),
        (x.permute([0, 0]), "not an order"),
        (x.sum(-3), "no axis -3"),
        (x.slice(1, 2..usize::MAX), "cannot take"),
        (x.slice(1, 2..1), "cannot take 2..1"),
        (x.broadcast([3]), "cannot broadcast"),
        (x.matmul(&x), "cannot multiply f32[2, 3] by f32[2, 3]"),
        (x.take(&x), "indices must be integers"),
        (x.reshape([INFER, 4]), "cannot infer one size"),
        (x.reshape([INFER, INFER]), "cannot infer one size"),
        (x.at(..0).reshape([0, INFER]), "cannot infer one size"),
        (x.sum(Keep([1, -1])), "named twice"),
        (x.squeeze(0), "only those of size 1"),
        (x.unsqueeze(isize::MIN), "no axis"),
        (x.flatten(1, 0), "cannot join axes 1 to 0"),
        (x.at((0, 0, 0)), "no axis 2"),
        (x.at(-3), "cannot take -3"),
        (x.slice(0, ..=usize::MAX), "cannot take"),
        (x.slice_by(0, .., 0), "in steps of 0"),
        (x.split(1, [usize::MAX, 4])[0].clone(), "cannot split"),
        (x.repeat(0, usize::MAX), "too many elements"),
        (x.pad(0, [usize::MAX, 0], 0), "too many elements"),
        (x.pad_reflect(0, [2, 0]), "cannot mirror"),
        (Tensor::concat(&[] as &[Tensor], 0), "no tensors"),
        (Tensor::concat(&[&x, &x.at(0)], 1), "cannot join f32[2, 3] and f32[3]"),
        (x.gather(0, &Tensor::arange(3)), "cannot gather"),
        (x.scatter(0, &Tensor::from([[0, 1]]), 1), "cannot put"),
        (x.top_k(1, 4).0, "the 4 largest"),
        (x.at(..0).argmax(0), "position of an extreme"),
        (x.at(0).tril(0), "needs two axes"),
        (x.bitcast(DType::U16), "cannot read the bits"),
        (!&x, "takes bool or integers"),
        (Tensor::full(DType::U8, [1], 256), "256 does not fit"),
        (Tensor::range(DType::U8, 0, 300, 1), "cannot count"),
        (Tensor::range(DType::F32, 0, 1, 0), "cannot count"),
        (Tensor::range(DType::U64, 0, u64::MAX, 1), "cannot count"),
        (Tensor::linspace(DType::I32, 0.0, 1.0, 2), "are floats"),
        (Tensor::integers(3..3, [1], 0), "no integers"),
        (Tensor::normal([usize::MAX, 2], 0), "cannot count"),
        (x.layer_norm(x.slice(1, 0), 0, 0.0), "cannot broadcast"),
        (Rope::new(3, RopeOptions::default()).forward(&x, 0), "an even number"),
        (Rope::new(4, RopeOptions::default()).forward(&x, 0), "cannot turn"),
        (Tensor::einsum("ij,jk", &[&x]), "names 2 operands"),
        (Tensor::einsum("ij,jk", &[&x, &x]), "j has the sizes 3 and 2"),
        (Tensor::einsum("ijk", &[&x]), "does not name the axes"),
        (Tensor::einsum("ij->ii", &[&x]), "repeated or in no operand"),
        (Tensor::einsum("i.é->", &[&x]), "only letters"),
        (&x << 1, "Shl does not take"),
        (words(&[1], &[1]) + -1, "-1 does not fit"),
        (x.sample(&x, &x), "takes u32 keys"),
        (Tensor::from_vec(vec![1.0f32], [2]), "has 2 elements, not 1"),
        (Tensor::placeholder(DType::F32, [2]) + 1.0, "has no value"),
    ];
    for (tensor, want) in cases {
        let message = error(tensor);
        assert!(message.contains(want), "{message}");
        assert!(message.contains("api.rs") || want == "has no value", "{message}");
    }
    assert!(x.to_vec::<u32>().unwrap_err().to_string().contains("cast it first"));
    assert!(Program::new(&Device::cpu().unwrap(), &[&x], &[&x]).is_err());
}

#[test]
fn rope_turns_pairs_half_a_head_apart() {
    let rotation = Rotation::new(&words(&[1], &[1]), &[std::f32::consts::FRAC_PI_2, 0.0]);
    let turned = floats(&[1.0, 2.0, 3.0, 4.0]).reshape([1, 1, 4]).rope(&rotation).to_vec::<f32>().unwrap();
    assert!(turned.iter().zip([-3.0, 2.0, 1.0, 4.0]).all(|(got, want)| (got - want).abs() < 1e-6), "{turned:?}");
}

#[test]
fn attention_remembers_earlier_tokens_and_guards_its_pool() {
    let device = Device::cpu().unwrap();
    let pool = device.state(DType::F32, [1, 2, 1, 4, 2]).unwrap();
    let attend = |position, value: f32| {
        let pages =
            Pages { tables: words(&[0], &[1, 1]), sequences: words(&[0], &[1]), positions: words(&[position], &[1]) };
        let (zeros, value) = (Tensor::full(DType::F32, [1, 1, 2], 0.0), Tensor::full(DType::F32, [1, 1, 2], value));
        zeros.paged_attention(&zeros, &value, &pool, &pages, 1.0)
    };
    assert_eq!(attend(0, 2.0).to_vec::<f32>().unwrap(), [2.0; 2]);
    assert_eq!(attend(1, 6.0).to_vec::<f32>().unwrap(), [4.0; 2]);
    assert!(error(attend(2, 1.0) + attend(3, 1.0)).contains("cannot be used again"));
}

#[test]
fn a_long_chain_is_evaluated_and_dropped_on_a_small_stack() {
    let chain = || (0..300_000).fold(floats(&[3.0]), |x, _| -x);
    let thread = std::thread::Builder::new().stack_size(2 << 20).spawn(move || {
        drop(chain());
        chain().to_vec::<f32>().unwrap()
    });
    assert_eq!(thread.unwrap().join().unwrap(), [3.0]);
}

#[test]
fn device_names_parse() {
    assert_eq!(
        ["cuda", "cuda:3", "cpu"].map(|name| name.parse().ok()),
        [DeviceName::Cuda(0), DeviceName::Cuda(3), DeviceName::Cpu].map(Some)
    );
    assert!(["gpu", "cuda:", "cuda:-1", "cpu:0"].iter().all(|name| name.parse::<DeviceName>().is_err()));
}

#[test]
fn a_mistake_survives_every_kind_of_operation() {
    let (x, wrong) = (floats(&[1.0; 6]).reshape([2, 3]), floats(&[1.0]).reshape([2]));
    let rope = Rope::new(2, RopeOptions::default());
    for tensor in [
        wrong.pow(0),
        wrong.full_like(1),
        wrong.gt(u64::MAX),
        wrong.flip(..),
        wrong.var(.., 1),
        wrong.top_k(0, 1).0,
        wrong.chunk::<2>(0)[1].clone(),
        wrong.categorical(-1, 0),
        x.gather(0, &wrong),
        x.scatter(0, &wrong, 1),
        x.layer_norm(1, &wrong, 0.0),
        rope.forward(&x, &wrong),
        Tensor::stack(&[&x, &wrong], 0),
        Tensor::einsum("ij,j", &[&x, &wrong]),
    ] {
        assert!(error(tensor).starts_with("cannot reshape f32[1] to [2]"));
    }
    assert!(wrong.item::<f32>().unwrap_err().to_string().starts_with("cannot reshape"));
    assert!(wrong.to_string().starts_with("error: cannot reshape"));
}

#[test]
fn types_are_promoted() {
    use DType::*;
    let of = |dtype| Tensor::ones(dtype, [1]);
    for (tensor, want) in [
        (of(U8) + of(I8), I16),
        (of(U32) * of(I32), I64),
        (of(I64) + of(F16), F16),
        (of(F16) + of(BF16), F32),
        (of(F32) - of(F64), F64),
        (of(Bool) + of(U16), U16),
        (of(U8) + 1, U8),
        (of(BF16) * 0.1, BF16),
        (of(I16) * 0.5, F32),
        (of(Bool) + 1, I32),
        (of(I64) / of(I64), F32),
        (of(U8).exp(), F32),
        (of(F16).gelu(), F16),
        (of(Bool).select(1, 0.5), F32),
        (of(Bool).sum(0), I32),
        (of(U8).cumsum(0), U32),
        (of(I8).max(0), I8),
        (of(I8).mean(0), F32),
        (of(F16).var(0, 0), F16),
        (of(F64).argmax(0), U32),
        (Tensor::concat(&[of(U8), of(BF16)], 0), BF16),
    ] {
        assert_eq!((tensor.check().is_ok(), tensor.dtype()), (true, want));
    }
    assert_eq!((of(F64) * 0.1).item::<f64>().unwrap(), 0.1);
    assert_eq!(
        Tensor::from([2, 1, -1, -1]).pow(Tensor::from([-1, -5, -3, -2])).to_vec::<i32>().unwrap(),
        [0, 1, -1, 1]
    );
}

/// Kolmogorov's statistic against a distribution function, times the root of the count. It passes 1.95 once in 1000.
fn distance(draws: Tensor, share_below: impl Fn(&Tensor) -> Tensor) -> f64 {
    let (count, draws) = (draws.count() as f64, draws.to(&Device::cpu().unwrap()).unwrap().cast(DType::F64));
    let mut shares = values(&share_below(&draws));
    shares.sort_by(f64::total_cmp);
    assert!(shares.iter().all(|share| (0.0..=1.0).contains(share)));
    (0..).zip(shares).map(|(i, share)| (share - f64::from(i) / count).abs()).fold(0.0, f64::max) * count.sqrt()
}

#[test]
fn draws_follow_their_distributions() {
    const COUNT: usize = 100_000;
    for seed in 0..3 {
        assert!(distance(Tensor::uniform([COUNT], seed), Tensor::clone) < 1.95);
        assert!(distance(Tensor::normal([COUNT], seed), |x| ((x * 0.5f64.sqrt()).erf() + 1) / 2) < 1.95);
        for span in [3u64 << 30, (1 << 32) + 5, 3 << 62] {
            assert!(distance(Tensor::integers(7..7 + span, [COUNT], seed), |x| (x - 7) / span) < 1.95);
        }
        // Spread over the draw's own share of the unit interval, a discrete draw is uniform.
        let jitter = Tensor::uniform([COUNT], seed + 10);
        assert!(distance(Tensor::integers(0..3u64 << 30, [COUNT], seed) % 3, |x| (x + &jitter) / 3) < 1.95);
        let odds = Tensor::from([0.5, 0.0, 0.125, 0.375]);
        let drawn = odds.cast(DType::F32).log().broadcast([COUNT, 4]).categorical(-1, seed);
        let share = |x: &Tensor| odds.cumsum(0).take(&x.cast(DType::U32)) - odds.take(&x.cast(DType::U32)) * &jitter;
        assert!(distance(drawn, share) < 1.95);
    }
    let correlation = (Tensor::normal([COUNT], 1) * Tensor::normal([COUNT], 2)).mean(..).item::<f32>().unwrap();
    assert!(correlation.abs() * (COUNT as f32).sqrt() < 3.3);
}

#[test]
fn tensors_print_readably() {
    let cube = Tensor::range(DType::I8, -4, 4, 1).reshape([2, 2, 2]);
    assert_eq!(cube.to_string(), "i8[2, 2, 2]\n[[[-4, -3],\n  [-2, -1]],\n\n [[ 0,  1],\n  [ 2,  3]]]");
    assert_eq!(floats(&[1.0 / 3.0, f32::NAN, -2.0]).to_string(), "f32[3]\n[ 0.3333,     NaN, -2.0000]");
    assert_eq!(format!("{:.1}", floats(&[1.26e-9, 1.0])), "f32[2]\n[1.3e-9,  1.0e0]");
    assert_eq!(Tensor::scalar(u64::MAX).to_string(), "u64[] 18446744073709551615");
    assert_eq!(Tensor::zeros(DType::Bool, [2, 0]).to_string(), "bool[2, 0]\n[]");
    assert!(Tensor::placeholder(DType::F32, [2]).to_string().contains("has no value"));
    assert!(Tensor::arange(1000).to_string().lines().all(|line| line.len() <= 100));
    let rows = |row: &str| [row; 3].join(",\n ");
    let edge = rows("[1, 1, 1, ..., 1, 1, 1]");
    let huge = Tensor::ones(DType::U8, [1 << 20, 1 << 20]);
    assert_eq!(huge.to_string(), format!("u8[1048576, 1048576]\n[{edge},\n ...,\n {edge}]"));
}
