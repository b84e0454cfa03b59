use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::LazyLock;

use serde_json::json;
use tilewright_llm::{Config, Decoder, Engine, Request, Sampling};
use tilewright_tensor::{DType, Device, DeviceName, Draw, Isa, Pages, Sampler, SamplerRow, Tensor, plan};

fn decoder(model_type: &str, precision: DType) -> Decoder {
    let folder = tempfile::tempdir().unwrap();
    let config = json!({
        "model_type": model_type, "num_hidden_layers": 2, "hidden_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2,
        "head_dim": 16, "intermediate_size": 80, "vocab_size": 101, "dtype": "bfloat16",
    });
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    Decoder::random(Config::read(folder.path()).unwrap(), Some(precision), 1).unwrap()
}

static WARM: LazyLock<Sampling> = LazyLock::new(|| Sampling { temperature: 0.7, seed: 5, ..Sampling::default() });

fn steps(model_type: &str, tokens: usize) -> String {
    let words = |shape: &[usize]| Tensor::placeholder(DType::U32, shape);
    let pages = Pages { tables: words(&[1, 4]), sequences: words(&[tokens]), positions: words(&[tokens]) };
    let pools = [0, 1].map(|_| Device::cpu().unwrap().state(DType::BF16, [4, 2, 2, 16, 16]).unwrap());
    let logits = decoder(model_type, DType::BF16).logits(&words(&[tokens]), &pages, &pools, &words(&[1])).unwrap();
    let mut sampler = Sampler::new(101);
    sampler.set([SamplerRow { sampling: &WARM, prompt: &[], answer: &[], stream: 0 }]).unwrap();
    plan(&[&sampler.draws(&logits)]).unwrap().to_string()
}

#[test]
fn a_layer_is_five_steps_in_decoding_and_seven_in_prefill() {
    assert_eq!(steps("llama", 1), steps("qwen3", 1));
    insta::assert_snapshot!(steps("llama", 1), @"
    map [48]
    matmul [1, 48]+prologue by 1x64 1x32 1x32
    map [2, 16]
    attention [1, 4, 16]+prologue
    matmul [1, 64] by 1x48+epilogue
    matmul [1, 48]+prologue by 2x80+epilogue
    matmul [1, 80] by 1x48+epilogue
    matmul [1, 48]+prologue by 1x64 1x32 1x32
    attention [1, 4, 16]+prologue
    matmul [1, 64] by 1x48+epilogue
    matmul [1, 48]+prologue by 2x80+epilogue
    matmul [1, 80] by 1x48+epilogue
    matmul [1, 48]+prologue by 1x101
    pick [1, 101]+prologue
    ");
    // From its attention on, the last layer has only the wanted token, and is as in decoding.
    assert_eq!(steps("qwen3", 32).lines().count(), steps("qwen3", 1).lines().count() + 2 + 1);
}

fn request(sequence: usize, tokens: &[u32]) -> Request<'_> {
    Request { sequence, tokens, is_answer: false, sampling: &WARM }
}

/// A prompt whole, in chunks, token by token and beside another gives one answer, which is the CPU's.
fn the_way_a_prompt_is_fed_does_not_matter(device: &Device, len: u32) {
    let (decoder, prompt) = (decoder("qwen3", DType::F32), Vec::from_iter((0..len).map(|i| i * i % 101)));
    let want = Engine::new(&decoder, &Device::cpu().unwrap(), 1, 1000).unwrap().feed(request(0, &prompt)).unwrap();
    let check = |got: Draw| {
        assert!(
            got.token == want.token && (got.log_probability - want.log_probability).abs() < 1e-4,
            "{got:?}, not {want:?}"
        )
    };
    let mut engine = Engine::new(&decoder, device, 3, prompt.len()).unwrap();
    for chunk in [prompt.len(), 23, 1] {
        engine.clear();
        check(
            prompt
                .chunks(chunk)
                .map(|tokens| engine.feed(request(1, tokens)).unwrap())
                .fold(Draw::default(), |_, draw| draw),
        );
    }
    engine.clear();
    let together = prompt.chunks(9).map(|tokens| engine.step(&[request(2, &[7, 8]), request(0, tokens)]).unwrap()[1]);
    check(together.fold(Draw::default(), |_, draw| draw));
}

#[test]
fn feeding_does_not_matter_on_the_cpu() {
    the_way_a_prompt_is_fed_does_not_matter(&Device::cpu_with(3, Isa::best()).unwrap(), 700);
}

#[test]
fn feeding_does_not_matter_in_the_simulator() {
    the_way_a_prompt_is_fed_does_not_matter(&Device::open(DeviceName::Sim, None).unwrap(), 70);
}

#[test]
#[ignore = "needs a Metal, Vulkan or DX12 adapter"]
fn feeding_does_not_matter_on_wgpu() {
    the_way_a_prompt_is_fed_does_not_matter(&Device::wgpu(0).unwrap(), 70);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn feeding_does_not_matter_on_cuda() {
    the_way_a_prompt_is_fed_does_not_matter(&Device::cuda(0).unwrap(), 700);
}

#[test]
fn a_refused_step_changes_nothing() {
    let new = || Engine::new(&decoder("llama", DType::BF16), &Device::cpu().unwrap(), 2, 4).unwrap();
    let mut engine = new();
    for bad in [request(2, &[1]), request(1, &[]), request(1, &[101]), request(1, &[1; 5]), request(0, &[1])] {
        assert!(engine.step(&[request(0, &[1, 2]), bad]).is_err(), "{bad:?}");
    }
    assert_eq!(engine.feed(request(0, &[3; 4])).unwrap(), new().feed(request(0, &[3; 4])).unwrap());
}

#[test]
fn penalties_see_their_own_sequence_and_leave_log_probabilities_alone() {
    let mut engine = Engine::new(&decoder("llama", DType::F32), &Device::cpu().unwrap(), 2, 200).unwrap();
    let (greedy, never_again) = (Sampling::default(), Sampling { presence_penalty: 1e3, ..Sampling::default() });
    let mut answers = [vec![], vec![]];
    for _ in 0..101 {
        let requests = [(0, &never_again), (1, &greedy)].map(|(sequence, sampling)| {
            let last: Option<&u32> = answers[sequence].last();
            Request {
                sequence,
                tokens: last.map_or(&[1, 2], std::slice::from_ref),
                is_answer: last.is_some(),
                sampling,
            }
        });
        let draws = engine.step(&requests).unwrap();
        assert!(draws.iter().all(|draw| (-20.0..0.0).contains(&draw.log_probability)), "{draws:?}");
        answers.iter_mut().zip(draws).for_each(|(answer, draw)| answer.push(draw.token));
    }
    // The prompt's tokens are not penalised, so each token comes exactly once.
    answers[0].sort_unstable();
    assert_eq!(answers[0], Vec::from_iter(0..101));

    engine.clear();
    let mut token = engine.feed(Request { sampling: &greedy, ..request(0, &[1, 2]) }).unwrap().token;
    for &want in &answers[1] {
        assert_eq!(token, want);
        token = engine.feed(Request { sampling: &greedy, ..request(0, &[token]) }).unwrap().token;
    }
}

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[allow(unsafe_code)]
// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's.
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn steady_decoding_neither_compiles_nor_allocates(device: &Device) {
    let everything = Sampling { top_k: 50, top_p: 0.9, min_p: 0.01, repetition_penalty: 1.1, ..WARM.clone() };
    for mut sampling in [Sampling::default(), WARM.clone(), everything] {
        let mut engine = Engine::new(&decoder("llama", DType::BF16), device, 1, 501).unwrap();
        let mut draw = engine.feed(Request { sampling: &sampling, ..request(0, &[1]) }).unwrap();
        let counts = || (device.kernels_compiled(), device.plans_cached(), ALLOCATIONS.get());
        let before = counts();
        for _ in 0..500 {
            (sampling.seed, sampling.temperature) = (sampling.seed + 1, sampling.temperature * 1.001);
            let tokens = &[draw.token];
            draw = engine.feed(Request { sequence: 0, tokens, is_answer: true, sampling: &sampling }).unwrap();
        }
        assert_eq!(counts(), before);
    }
}

#[test]
fn decoding_is_steady_on_the_cpu() {
    // With one thread every task runs where allocations are counted; with two the pool is at work.
    [1, 2].iter().for_each(|&threads| {
        steady_decoding_neither_compiles_nor_allocates(&Device::cpu_with(threads, Isa::best()).unwrap())
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn decoding_is_steady_on_cuda() {
    steady_decoding_neither_compiles_nor_allocates(&Device::cuda(0).unwrap());
}
