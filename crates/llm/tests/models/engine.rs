use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use serde_json::json;
use tilewright_llm::{Config, Decoder, Engine, Request, Sampling};
use tilewright_tensor::{DType, Device, DeviceName, Draw, Isa, Pages, Tensor, plan};

fn decoder(model_type: &str, precision: DType) -> Decoder {
    let folder = tempfile::tempdir().unwrap();
    let config = json!({
        "model_type": model_type, "num_hidden_layers": 2, "hidden_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2,
        "head_dim": 16, "intermediate_size": 80, "vocab_size": 101, "dtype": "bfloat16",
    });
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    Decoder::random(Config::read(folder.path()).unwrap(), Some(precision), 1).unwrap()
}

fn steps(model_type: &str, tokens: usize) -> String {
    let words = |shape: &[usize]| Tensor::placeholder(DType::U32, shape);
    let pages = Pages { tables: words(&[1, 4]), sequences: words(&[tokens]), positions: words(&[tokens]) };
    let pools = [0, 1].map(|_| Device::cpu().unwrap().state(DType::BF16, [4, 2, 2, 16, 16]).unwrap());
    let logits = decoder(model_type, DType::BF16).logits(&words(&[tokens]), &pages, &pools, &words(&[1])).unwrap();
    plan(&[&logits.sample(&Tensor::placeholder(DType::F32, [1]), &words(&[1, 2]))]).unwrap().to_string()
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
    assert_eq!(steps("qwen3", 32).lines().count(), steps("qwen3", 1).lines().count() + 2 * 2);
}

fn request(sequence: usize, tokens: &[u32]) -> Request<'_> {
    Request { sequence, tokens, sampling: Sampling { temperature: 0.7, seed: 5 } }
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
    let mut engine = Engine::new(&decoder("llama", DType::BF16), device, 1, 501).unwrap();
    let mut draw = engine.feed(request(0, &[1])).unwrap();
    let counts = || (device.kernels_compiled(), device.plans_cached(), ALLOCATIONS.get());
    let before = counts();
    for _ in 0..500 {
        draw = engine.feed(request(0, &[draw.token])).unwrap();
    }
    assert_eq!(counts(), before);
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
