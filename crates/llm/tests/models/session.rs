//! The cache's growth and reuse, and requests that come and go.

use std::ops::ControlFlow;

use serde_json::{Value, json};
use tilewright_llm::{
    Completion, Config, Decoder, Engine, Error, Finish, Model, Prompt, Sampling, Session, Settings, Storage,
};
use tilewright_tensor::{DType, Device, DeviceName, Format, Tensor, load_safetensors, random_key, save_safetensors};

use crate::families::relative_error;
use crate::fixture::{id, scripted, set};

const VOCABULARY: usize = 101;

fn config(own: Value) -> Config {
    let folder = tempfile::tempdir().unwrap();
    let mut config = json!({
        "num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16,
        "intermediate_size": 32, "vocab_size": VOCABULARY,
    });
    config.as_object_mut().unwrap().extend(own.as_object().unwrap().clone());
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    Config::read(folder.path()).unwrap()
}

/// A window on every other layer; and keys that all change once a sequence passes 150 tokens.
fn decoders() -> [Decoder; 2] {
    let scaling = json!({ "type": "longrope", "short_factor": vec![1; 8], "long_factor": vec![3; 8] });
    let phi = json!({ "model_type": "phi3", "original_max_position_embeddings": 150, "rope_scaling": scaling });
    [json!({ "model_type": "gemma2", "sliding_window": 70 }), phi]
        .map(|own| Decoder::random(config(own), None, 1).unwrap())
}

fn draw(seed: u64, index: usize, below: usize) -> usize {
    random_key(seed, index as u64)[0] as usize % below
}

fn tokens(seed: u64, len: usize) -> Vec<u32> {
    (0..len).map(|index| draw(seed, index, VOCABULARY) as u32).collect()
}

fn last_row(logits: &[f32]) -> &[f32] {
    &logits[logits.len() - VOCABULARY..]
}

/// Sequences start from random prefixes of earlier ones and grow in random chunks, in a cache too small to keep all.
fn a_cached_prefix_changes_nothing(device: &Device, rounds: usize) {
    for decoder in decoders() {
        let (mut engine, mut texts, mut reused) =
            (Engine::new(&decoder, device, 3, 320).unwrap(), vec![tokens(0, 200)], 0);
        for round in 0..rounds {
            let choose = |what, below| draw(what, round, below);
            let (earlier, sequence) = (&texts[texts.len() - 1 - choose(1, texts.len().min(4))], choose(2, 3));
            let kept = earlier.len() - choose(3, earlier.len()) / (1 + choose(4, 8));
            let text = [&earlier[..kept.min(260)], &tokens(round as u64 + 9, 1 + choose(5, 60))].concat();
            let prompt = text.len() - choose(6, text.len().min(20));
            let start = engine.begin(sequence, &text[..prompt]).unwrap();
            assert_eq!(engine.tokens(sequence), &text[..start]);
            let got =
                text[start..].chunks([1, 16, 64][choose(7, 3)]).map(|chunk| engine.logits(sequence, chunk).unwrap());
            let got = got.fold(Vec::new(), |_, logits| logits);
            let want = Engine::new(&decoder, &Device::cpu().unwrap(), 1, 320).unwrap().logits(0, &text).unwrap();
            assert!(relative_error(last_row(&got), last_row(&want)) < 1e-5, "round {round}");
            if choose(8, 2) == 0 {
                engine.release(sequence);
            }
            reused += start;
            texts.push(text);
        }
        assert!(reused > 20 * rounds, "{reused}");
    }
}

#[test]
fn a_cached_prefix_changes_nothing_on_the_cpu() {
    a_cached_prefix_changes_nothing(&Device::cpu().unwrap(), 60);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_cached_prefix_changes_nothing_on_cuda() {
    a_cached_prefix_changes_nothing(&Device::cuda(0).unwrap(), 20);
}

fn the_cache_grows_with_use_and_keeps_what_it_holds(device: &Device) {
    let ([decoder, _], text) = (decoders(), tokens(1, 2200));
    let [mut growing, mut fixed] = [0, 1].map(|_| Engine::new(&decoder, device, 64, 1 << 21).unwrap());
    fixed.fix_capacity(2240).unwrap();
    for (part, capacity) in [(&text[..2048], 2048), (&text[2048..], 4096)] {
        let [got, want] = [&mut growing, &mut fixed].map(|engine| engine.logits(5, part).unwrap());
        assert!(relative_error(&got, &want) < 1e-6);
        assert_eq!(growing.capacity(), capacity);
    }
    assert!(matches!(fixed.logits(5, &text[..41]), Err(Error::CacheFull { tokens: 2240 })));
    assert_eq!(fixed.tokens(5), text);
}

#[test]
fn the_cache_grows_on_the_cpu() {
    the_cache_grows_with_use_and_keeps_what_it_holds(&Device::cpu().unwrap());
}

#[test]
#[ignore = "needs a Metal, Vulkan or DX12 adapter"]
fn the_cache_grows_on_wgpu() {
    the_cache_grows_with_use_and_keeps_what_it_holds(&Device::wgpu(0).unwrap());
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn the_cache_grows_on_cuda() {
    the_cache_grows_with_use_and_keeps_what_it_holds(&Device::cuda(0).unwrap());
    a_model_that_will_not_fit_says_so(&Device::cuda(0).unwrap());
}

fn a_model_that_will_not_fit_says_so(device: &Device) {
    let huge = config(
        json!({ "model_type": "llama", "num_hidden_layers": 1024, "hidden_size": 32768, "intermediate_size": 32768 }),
    );
    for (quant, want) in [(None, "needs 12300.28 GiB"), (Some(Format::Q4_0), "GiB of weights")] {
        let decoder = Decoder::random_with(huge.clone(), Storage { quant, ..Storage::default() }, 0).unwrap();
        let message = Engine::new(&decoder, device, 1, 64).err().unwrap().to_string();
        assert!(message.contains(want) && message.contains(&format!("but {} has ", device.name())), "{message}");
    }
}

#[test]
fn a_model_that_will_not_fit_the_cpu_says_so() {
    a_model_that_will_not_fit_says_so(&Device::cpu().unwrap());
}

#[test]
fn after_a_warm_up_no_step_compiles() {
    let device = Device::open_with_cache(DeviceName::Sim, None, None).unwrap();
    let decoder = Decoder::random(config(json!({ "model_type": "llama", "num_hidden_layers": 1 })), None, 0).unwrap();
    Engine::new(&decoder, &device, 2, 40).unwrap().warm_up(&Sampling::default()).unwrap();
    let (compiled, sampling) = (device.kernels_compiled(), &Sampling::default());
    for (context, len) in [(4096, 37), (7, 3), (1100, 1)] {
        let request = |sequence, tokens| tilewright_llm::Request { sequence, tokens, is_answer: false, sampling };
        let (mut engine, text) = (Engine::new(&decoder, &device, 2, context).unwrap(), tokens(0, len));
        engine.feed(request(0, &text)).unwrap();
        engine.step(&[request(0, &[1]), request(1, &text)]).unwrap();
    }
    assert!(compiled > 0 && device.kernels_compiled() == compiled);
}

/// The scripted model's tokenizer with random weights, so that every token of a prompt shows in the answer.
fn random_model() -> Model {
    let (folder, mut seed) = (scripted(&[]), 0);
    let path = folder.path().join("model.safetensors");
    let weights = load_safetensors(&path).unwrap().into_iter().map(|(name, weight)| {
        seed += 1;
        (name, if weight.rank() == 1 { weight } else { (Tensor::uniform(weight.shape(), seed) - 0.5) * 0.4 })
    });
    save_safetensors(&path, Vec::from_iter(weights)).unwrap();
    set(folder.path(), "config.json", "max_position_embeddings", json!(1024));
    Model::load(folder.path(), &Device::cpu().unwrap(), Some(DType::F32)).unwrap()
}

fn finish(session: &mut Session) -> Vec<Completion> {
    let mut done = Vec::new();
    while !session.is_idle() {
        done.extend(
            session.step().into_iter().filter_map(|(ticket, event)| Some((ticket, event.unwrap().completion?))),
        );
    }
    done.sort_by_key(|(ticket, _)| *ticket);
    done.into_iter().map(|(_, completion)| completion).collect()
}

#[track_caller]
fn assert_same(got: &[Completion], want: &[Completion]) {
    assert_eq!(got.len(), want.len());
    for (got, want) in got.iter().zip(want) {
        assert_eq!((&got.token_ids, &got.text, got.finish_reason), (&want.token_ids, &want.text, want.finish_reason));
        assert!(got.logprobs.iter().zip(&want.logprobs).all(|(a, b)| (a - b).abs() < 1e-4));
    }
}

#[test]
fn an_answer_is_the_same_alone_in_a_batch_and_when_it_has_had_to_wait_for_room() {
    let model = random_model();
    let sampling = Sampling { temperature: 0.9, frequency_penalty: 0.5, seed: 3, ..Sampling::default() };
    let settings = Settings { max_tokens: 90, sampling, ..Settings::default() };
    let prompts = [(1, 600), (2, 1), (1, 300), (3, 63), (1, 601), (4, 1024)]
        .map(|(seed, len)| Prompt::from_ids(tokens(seed, len)));
    let alone =
        prompts.each_ref().map(|prompt| model.generate(prompt, &settings, |_| ControlFlow::Continue(())).unwrap());
    assert_same(&model.generate_batch(&prompts, &settings).unwrap(), &alone);

    let mut session = model.session(4, None).unwrap();
    session.fix_capacity(768).unwrap();
    prompts.iter().for_each(|prompt| _ = session.submit(prompt, &settings).unwrap());
    assert_same(&finish(&mut session), &alone);
    assert!(session.reused_tokens() >= 256 + 576, "{}", session.reused_tokens());

    session.submit(&Prompt::from_ids(tokens(5, 800)), &settings).unwrap();
    let (_, failed) = std::iter::repeat_with(|| session.step()).flatten().next().unwrap();
    assert!(matches!(failed, Err(Error::CacheFull { .. })) && session.is_idle());

    let streamed = model.stream(&prompts[3], &settings).unwrap().map(Result::unwrap);
    assert_eq!(String::from_iter(streamed.map(|event| event.text)), alone[3].text);
    let scores = model.score(&[prompts[3].ids(), &alone[3].token_ids].concat()).unwrap();
    assert!(relative_error(&scores[62..], &alone[3].logprobs) < 1e-5);
}

#[test]
fn cancelling_while_queued_in_prefill_or_in_decoding_leaves_the_others_alone() {
    let (model, settings) = (random_model(), Settings { max_tokens: 12, ..Settings::default() });
    let prompts = [5, 9, 900, 7, 8].map(|len| Prompt::from_ids(tokens(len, len as usize)));
    let mut session = model.session(3, None).unwrap();
    let tickets = prompts.each_ref().map(|prompt| session.submit(prompt, &settings).unwrap());
    session.step();
    let lengths = [1, 2, 3].map(|index| session.cancel(tickets[index]).unwrap().token_ids.len());
    assert!(lengths == [1, 0, 0] && session.cancel(tickets[1]).is_none());
    let want = model.generate_batch(&[prompts[0].clone(), prompts[4].clone()], &settings).unwrap();
    assert_same(&finish(&mut session), &want);

    let (canceller, endless) = (session.canceller(), Settings::default());
    let cancel = |_: &str| {
        canceller.cancel();
        ControlFlow::Continue(())
    };
    let stopped = session.generate(&prompts[0], &endless, cancel).unwrap();
    assert!(stopped.finish_reason == Finish::Stop && want[0].token_ids.starts_with(&stopped.token_ids));
    assert_same(&[session.generate(&prompts[0], &settings, |_| ControlFlow::Continue(())).unwrap()], &want[..1]);
}

#[test]
fn a_chat_reuses_its_last_turn_and_drops_the_oldest_when_full() {
    let folder = scripted(&["o", "k", "</s>"].map(id));
    let model = Model::load(folder.path(), &Device::cpu().unwrap(), None).unwrap();
    let mut chat = model.chat(Some("brief"), Settings { context: Some(100), ..Settings::default() }).unwrap();
    let mut say = |text: &str| {
        let reply = chat.say(text, |_| ControlFlow::Continue(()));
        reply.map(|reply| (reply.prompt_tokens, reply.reused_tokens, reply.dropped_turns))
    };
    // The template ends a prompt with a colon that is not in later ones.
    assert_eq!(["one", "two", "six"].map(|text| say(text).unwrap()), [(24, 0, 0), (46, 23, 0), (68, 45, 0)]);
    assert!(matches!(say(&"x".repeat(80)), Err(Error::TooLong { tokens: 101, context: 100 })));
    assert_eq!(say("a longer one").unwrap().2, 2);
    let contents = Vec::from_iter(chat.messages().iter().map(|message| &*message.content));
    assert_eq!(contents, ["brief", "six", "ok", "a longer one", "ok"]);
}
