//! `classify` and `detect`: one line of JSON for each photo.

use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use clap::Args;
use serde::Serialize;
use serde_json::json;
use tilewright::Device;
use tilewright::tasks::{Class, Classifier, DetectOptions, Detection, Detector, Photo, overlap};

use crate::{Options, Result, note, write_json};

/// The most photos in memory at a time.
const AT_ONCE: usize = 8;

#[derive(Args)]
struct Common {
    /// An ONNX file, its folder, or a name on the Hugging Face hub
    model: PathBuf,
    /// Photos, or folders of them
    #[arg(required = true)]
    images: Vec<PathBuf>,
}

#[derive(Args)]
pub struct Classify {
    #[command(flatten)]
    common: Common,
    /// The classes to give for each photo
    #[arg(long, value_name = "N", default_value = "5")]
    top: NonZeroUsize,
    /// Leave out classes whose probability is below this
    #[arg(long, value_name = "P", default_value_t = 0.0, value_parser = share)]
    conf: f32,
    /// The classes' names, one a line [default: as the model's files say]
    #[arg(long, value_name = "FILE")]
    labels: Option<PathBuf>,
}

#[derive(Args)]
pub struct Detect {
    #[command(flatten)]
    common: Common,
    /// Keep boxes whose confidence is above this
    #[arg(long, value_name = "P", default_value_t = DetectOptions::default().confidence, value_parser = share)]
    conf: f32,
    /// Drop a box that overlaps a better one of its class by more than this
    #[arg(long, value_name = "P", default_value_t = DetectOptions::default().iou, value_parser = share)]
    iou: f32,
    /// The most boxes in a photo
    #[arg(long, value_name = "N", default_value_t = DetectOptions::default().max_detections)]
    max_detections: usize,
    /// Write each photo with its boxes here, as NAME-boxes.jpg
    #[arg(long, value_name = "FOLDER")]
    output_dir: Option<PathBuf>,
}

fn share(text: &str) -> std::result::Result<f32, &'static str> {
    text.parse().ok().filter(|value| (0.0..=1.0).contains(value)).ok_or("it must be a number from 0 to 1")
}

#[derive(Serialize)]
struct Report<T> {
    image: String,
    width: usize,
    height: usize,
    #[serde(flatten)]
    found: T,
}

#[derive(Serialize)]
struct Classes {
    classes: Vec<Class>,
}

#[derive(Serialize)]
struct Detections {
    detections: Vec<Detection>,
    #[serde(skip_serializing_if = "Option::is_none")]
    output: Option<String>,
}

pub fn classify(arguments: &Classify, options: &Options, out: &mut impl Write) -> Result<()> {
    let photos = photos(&arguments.common.images);
    let device = options.open(options.device)?.expecting(photos.len() as u64);
    let mut classifier =
        Classifier::load(&options.hub(), &arguments.common.model, &device, crate::onnx::options(options))?;
    if let Some(path) = &arguments.labels {
        classifier = classifier.with_names(crate::language::read_text(path)?.trim_end().lines().map(str::trim));
    }
    each(&photos, &device, out, |_, photo| {
        let mut classes = classifier.classify(photo.frame(), arguments.top.get())?;
        classes.retain(|class| class.confidence >= arguments.conf);
        Ok(Classes { classes })
    })
}

pub fn detect(arguments: &Detect, options: &Options, out: &mut impl Write) -> Result<()> {
    let photos = photos(&arguments.common.images);
    let device = options.open(options.device)?.expecting(photos.len() as u64);
    let detector = Detector::load(&options.hub(), &arguments.common.model, &device, crate::onnx::options(options))?;
    let &Detect { conf: confidence, iou, max_detections, .. } = arguments;
    let pictures = arguments.output_dir.as_deref().map(|folder| pictures(folder, &photos)).transpose()?;
    each(&photos, &device, out, |index, mut photo| {
        let detections = detector.detect(photo.frame(), &DetectOptions { confidence, iou, max_detections })?;
        let picture = pictures.as_ref().map(|pictures| &pictures[index]);
        if let Some(path) = picture {
            photo.draw(&detections);
            photo.save_jpeg(path)?;
        }
        Ok(Detections { detections, output: picture.map(|path| path.display().to_string()) })
    })
}

/// The files that are named, and the photos in the folders that are. A folder with none stays, and fails in its turn.
fn photos(arguments: &[PathBuf]) -> Vec<PathBuf> {
    // A phone's HEIC files are taken too, so that they are reported and not passed over.
    let is_photo = |path: &PathBuf| {
        let end = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        let is_hidden = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        Photo::EXTENSIONS.iter().chain(&["heic", "heif", "avif"]).any(|known| end == *known)
            && !is_hidden
            && !path.is_dir()
    };
    let inside = |path: &PathBuf| {
        let entries = std::fs::read_dir(path).into_iter().flatten().flatten();
        let mut files: Vec<_> = entries.map(|entry| entry.path()).filter(is_photo).collect();
        files.sort();
        if files.is_empty() { vec![path.clone()] } else { files }
    };
    arguments.iter().flat_map(inside).collect()
}

/// A file for each photo's picture, which is neither another's nor one of the photos.
fn pictures(folder: &Path, photos: &[PathBuf]) -> Result<Vec<PathBuf>> {
    std::fs::create_dir_all(folder).map_err(|error| format!("{}: {error}", folder.display()))?;
    // Some file systems ignore case.
    let key = |path: &Path| path.to_string_lossy().to_lowercase();
    let mut taken: HashSet<_> =
        photos.iter().filter_map(|photo| photo.canonicalize().ok()).map(|path| key(&path)).collect();
    let (whole, mut counts) = (folder.canonicalize()?, HashMap::new());
    let picture = |photo: &PathBuf| {
        let stem = photo.file_stem().unwrap_or_default().to_string_lossy();
        let count = counts.entry(stem.to_string()).or_insert(0usize);
        loop {
            *count += 1;
            let name = if *count == 1 { format!("{stem}-boxes.jpg") } else { format!("{stem}-boxes-{count}.jpg") };
            if taken.insert(key(&whole.join(&name))) {
                break folder.join(name);
            }
        }
    };
    Ok(photos.iter().map(picture).collect())
}

/// Reports what `work` finds in each photo. One that cannot be read is reported, and the rest go on.
fn each<T: Serialize + Send>(
    photos: &[PathBuf],
    device: &Device,
    out: &mut impl Write,
    work: impl Fn(usize, Photo) -> tilewright::tasks::Result<T> + Sync,
) -> Result<()> {
    // A model on the CPU takes every core, so one more photo is enough to have the next ready.
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let is_on_cpu = photos.len() <= AT_ONCE || !device.concrete().is_gpu();
    let (at_once, mut failed) = (if is_on_cpu { 2 } else { cores.clamp(2, AT_ONCE) }, 0);
    let read = |(index, path): (usize, &PathBuf)| {
        let image = path.display().to_string();
        let photo = match path.is_dir() {
            true => Err(format!("{image}: this folder has no photos of its own")),
            false => Photo::open(path).map_err(|error| error.to_string()),
        };
        photo.map_err(|error| (image.clone(), error)).map(|photo| {
            let (width, height) = (photo.frame().width(), photo.frame().height());
            work(index, photo).map(|found| Report { image, width, height, found })
        })
    };
    overlap(photos.iter().enumerate(), at_once, read, |report| match report {
        Ok(report) => write_json(out, &report?),
        Err((image, error)) => {
            failed += 1;
            note(&error);
            write_json(out, &json!({ "image": image, "error": error }))
        }
    })?;
    if failed == 0 { Ok(()) } else { Err(format!("{failed} of {} photos failed", photos.len()).into()) }
}
