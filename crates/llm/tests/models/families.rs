//! Every family against `transformers`, on the models that `checks/families.py` saves.
//!
//! `TILEWRIGHT_FAMILIES` names a folder that the script has filled already.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use tilewright_llm::{Config, Decoder, Engine, Request, Result, Sampling};
use tilewright_tensor::{DType, Device, DeviceName, Tensor, load_safetensors};

struct Expected {
    ids: Vec<u32>,
    /// Those that `logits` has a row for.
    positions: Vec<u32>,
    logits: Vec<f32>,
    /// For the first tokens as a sequence of their own.
    start: Vec<f32>,
    bf16_error: f32,
}

impl Expected {
    fn read(folder: &Path) -> Result<Expected> {
        let all: BTreeMap<String, Tensor> = load_safetensors(folder.join("expected.safetensors"))?;
        Ok(Expected {
            ids: all["ids"].to_vec()?,
            positions: all["positions"].to_vec()?,
            logits: all["logits"].to_vec()?,
            start: all["start"].to_vec()?,
            bf16_error: all["bf16_error"].item()?,
        })
    }

    /// The relative error of the logits. The start goes first, and its last tokens one by one.
    fn error(&self, decoder: &Decoder, device: &Device) -> Result<f32> {
        let (mut engine, vocabulary) = (Engine::new(decoder, device, 2, self.ids.len())?, decoder.config().vocabulary);
        let (start, sampling) = (self.start.len() / vocabulary, &Sampling::default());
        let mut got = engine.logits(0, &self.ids[..start - 8])?;
        for id in &self.ids[start - 8..start] {
            got.extend(engine.logits(0, &[*id])?);
        }
        let early = relative_error(&got, &self.start);

        let (mut got, mut fed) = (Vec::new(), 0);
        for run in self.positions.chunk_by(|a, b| a + 1 == *b) {
            let (first, end) = (run[0] as usize, run[0] as usize + run.len());
            if fed < first {
                engine.feed(Request { sequence: 1, tokens: &self.ids[fed..first], is_answer: false, sampling })?;
            }
            // The last comes alone, as in decoding.
            for tokens in [&self.ids[first..end - 1], &self.ids[end - 1..end]].into_iter().filter(|ids| !ids.is_empty())
            {
                got.extend(engine.logits(1, tokens)?);
            }
            fed = end;
        }
        let late = relative_error(&got, &self.logits);
        Ok(if early.is_nan() || early > late { early } else { late })
    }
}

pub fn relative_error(got: &[f32], want: &[f32]) -> f32 {
    assert_eq!(got.len(), want.len());
    let squares =
        got.iter().zip(want).fold([0.0; 2], |[gap, all], (got, want)| [gap + (got - want).powi(2), all + want * want]);
    (squares[0] / squares[1]).sqrt()
}

/// Prints the errors of one model in each of its forms, and returns whether they are all small.
fn check(folder: &Path, device: &Device) -> Result<bool> {
    let (want, gguf) = (Expected::read(folder)?, folder.join("model.gguf"));
    let name = folder.file_name().unwrap().to_string_lossy();
    // Packed weights meet 8-bit activations. At a far position, the last bit of a frequency shows.
    let exact = if name.ends_with("mlx") {
        want.bf16_error * 2.0
    } else if name.ends_with("far") {
        1e-3
    } else {
        2e-5
    };
    let mut forms = vec![("f32", folder, Some(DType::F32), exact), ("default", folder, None, want.bf16_error * 2.0)];
    forms.extend(gguf.exists().then_some(("gguf", &*gguf, None, exact)));
    let (mut line, mut is_right) = (format!("{name:22}"), true);
    for (form, path, precision, most) in forms {
        let error = want.error(&Decoder::load(path, precision)?, device)?;
        line += &format!(" {form} {error:.1e} of {most:.1e},");
        is_right &= error <= most;
    }
    let (mut old, new) = (Config::read(&folder.join("old"))?, Config::read(folder)?);
    old.dtype = new.dtype;
    println!("{line} old config equal: {}", old == new);
    Ok(is_right && old == new)
}

const UNUSUAL: [&str; 3] = ["gemma2", "qwen3-moe", "phi3-partial"];

fn check_all(device: &Device, is_wanted: impl Fn(&str) -> bool) {
    let scratch = tempfile::tempdir().unwrap();
    let models = std::env::var_os("TILEWRIGHT_FAMILIES").map(PathBuf::from).unwrap_or_else(|| {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../checks/families.py");
        assert!(Command::new("python3").arg(script).arg(scratch.path()).status().unwrap().success());
        scratch.path().into()
    });
    let mut folders = Vec::from_iter(models.read_dir().unwrap().map(|entry| entry.unwrap().path()));
    folders.retain(|folder| is_wanted(&folder.file_name().unwrap().to_string_lossy()));
    folders.sort();
    assert!(!folders.is_empty());
    folders.retain(|folder| !check(folder, device).inspect_err(|error| println!("{error}")).unwrap_or(false));
    assert!(folders.is_empty(), "{folders:?} differ");
}

#[test]
#[ignore = "needs Python with transformers"]
fn every_family_matches_transformers_on_the_cpu() {
    check_all(&Device::cpu().unwrap(), |_| true);
}

#[test]
#[ignore = "needs Python with transformers"]
fn the_least_usual_families_match_transformers_in_the_simulator() {
    check_all(&Device::open(DeviceName::Sim, None).unwrap(), |name| UNUSUAL.contains(&name));
}

#[test]
#[ignore = "needs an NVIDIA GPU, and Python with transformers"]
fn every_family_matches_transformers_on_cuda() {
    check_all(&Device::cuda(0).unwrap(), |_| true);
}

#[test]
#[ignore = "needs a Metal, Vulkan or DX12 adapter, and Python with transformers"]
fn the_least_usual_families_match_transformers_on_wgpu() {
    check_all(&Device::wgpu(0).unwrap(), |name| {
        std::env::var_os("TILEWRIGHT_FAMILIES").is_some() || UNUSUAL.contains(&name)
    });
}
