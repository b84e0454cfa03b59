//! What a photo shows.

use std::collections::BTreeMap;
use std::path::Path;

use image::imageops::{self, FilterType};
use image::{Rgb, RgbImage};
use serde_json::Value;
use tilewright_hub::{Hub, files};
use tilewright_onnx::{Model, Options};
use tilewright_tensor::{DType, Device, Tensor, ensure};

use super::{Frame, MAX_SIDE, image_size, names, run};
use crate::Result;
use crate::files::Files;

/// Of a longer strip than this only the middle is scaled, since only the middle is kept.
const MAX_ASPECT: usize = 8;

/// One answer to what a photo shows.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct Class {
    /// Its number.
    pub class: usize,
    /// Its name, or its number if the model comes with no names.
    pub name: String,
    /// Its probability.
    pub confidence: f32,
}

/// An image classifier with the scaling that it was trained on. Threads can share one.
pub struct Classifier {
    model: Model,
    device: Device,
    names: BTreeMap<usize, String>,
    recipe: Recipe,
}

/// How a photo becomes the model's input.
struct Recipe {
    /// The input's height and width, which are cut from the middle of the scaled photo.
    size: [usize; 2],
    /// The scaled photo's height and width, or the least that they are if it keeps its shape.
    scaled: [usize; 2],
    keeps_shape: bool,
    /// Where the cut starts, from half of the margin. `transformers` and torchvision differ by a pixel.
    round: fn(f64) -> f64,
    filter: FilterType,
    /// Of values that go up to 1.
    mean: [f32; 3],
    deviation: [f32; 3],
}

impl Classifier {
    /// Opens an ONNX file, a folder, or a repository or file on the hub.
    pub fn load(hub: &Hub, model: impl AsRef<Path>, device: &Device, options: Options) -> Result<Classifier> {
        let source = Files::open(hub, model.as_ref())?;
        let (config, processor) = (source.json(files::CONFIG)?, source.json("preprocessor_config.json")?);
        let model = source.model(device, options)?;
        let recipe = match model.metadata().get("task").map(String::as_str) {
            Some("classify") => {
                Recipe { mean: [0.0; 3], deviation: [1.0; 3], ..Recipe::imagenet(image_size(&model, [224; 2])?, 1.0) }
            }
            Some(task @ ("detect" | "segment" | "pose" | "obb")) => {
                return Err(crate::Error::invalid(format!("the model's task is `{task}`, not `classify`")));
            }
            _ if config["pretrained_cfg"].is_object() => Recipe::timm(&model, &config["pretrained_cfg"])?,
            _ if processor.is_object() => Recipe::transformers(&model, &processor)?,
            _ => Recipe::imagenet(image_size(&model, [224; 2])?, 0.875),
        };
        let Recipe { size, scaled, .. } = recipe;
        ensure!(
            (0..2).all(|axis| (size[axis]..=MAX_SIDE).contains(&scaled[axis])),
            "the model's settings scale photos to {scaled:?}, but it takes {size:?}"
        );
        let mut names = names(&model)?;
        if names.is_empty() {
            let listed = config["label_names"].as_array().into_iter().flatten().enumerate();
            let keyed = config["id2label"]
                .as_object()
                .into_iter()
                .flatten()
                .filter_map(|(key, name)| Some((key.parse().ok()?, name)));
            names.extend(listed.chain(keyed).filter_map(|(class, name)| Some((class, name.as_str()?.to_owned()))));
        }
        Ok(Classifier { model, device: device.clone(), names, recipe })
    }

    /// The same, with these names for its classes, in order.
    pub fn with_names(self, names: impl IntoIterator<Item = impl Into<String>>) -> Classifier {
        Classifier { names: names.into_iter().map(Into::into).enumerate().collect(), ..self }
    }

    /// The `count` likeliest classes, the likeliest first.
    pub fn classify(&self, frame: Frame, count: usize) -> Result<Vec<Class>> {
        let Recipe { size, mean, deviation, .. } = self.recipe;
        let pixels = Tensor::from_vec(self.recipe.scale(frame), [size[0], size[1], 3]).cast(DType::F32);
        let output = run(&self.model, &((pixels / 255.0 - Tensor::from(mean)) / Tensor::from(deviation)))?;
        let (shape, named) = (output.shape(), self.names.len());
        ensure!(shape.contains(&output.count()), "the model gives {shape:?} for an image, not a score for each class");
        ensure!(named == 0 || named == output.count(), "there are {named} names for {} classes", output.count());
        let mut scores = output.to(&self.device)?.to_vec::<f32>()?;
        ensure!(
            scores.iter().all(|score| score.is_finite()),
            "the model's output is not finite: its weights are damaged, or overflow this precision"
        );
        // Some files end in a softmax of their own.
        if scores.iter().any(|&score| score < 0.0) || (scores.iter().sum::<f32>() - 1.0).abs() > 1e-2 {
            scores = output.reshape([output.count()]).softmax(0).to(&self.device)?.to_vec()?;
        }
        let mut ranked = Vec::from_iter(scores.into_iter().enumerate());
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        let name = |class: usize| self.names.get(&class).cloned().unwrap_or(class.to_string());
        Ok(ranked
            .into_iter()
            .take(count)
            .map(|(class, confidence)| Class { class, name: name(class), confidence })
            .collect())
    }
}

fn number(value: &Value) -> Option<usize> {
    value.as_u64().and_then(|number| number.try_into().ok())
}

fn colours(value: &Value) -> Option<[f32; 3]> {
    serde_json::from_value(value.clone()).ok().or(value.as_f64().map(|all| [all as f32; 3]))
}

impl Recipe {
    /// The input is `share` of the scaled photo's shorter side.
    fn imagenet(size: [usize; 2], share: f64) -> Recipe {
        let (scaled, filter) = (size.map(|side| (side as f64 / share) as usize), FilterType::Triangle);
        Recipe {
            size,
            scaled,
            keeps_shape: true,
            round: f64::round_ties_even,
            filter,
            mean: [0.485, 0.456, 0.406],
            deviation: [0.229, 0.224, 0.225],
        }
    }

    fn timm(model: &Model, config: &Value) -> Result<Recipe> {
        let size = image_size(model, [1, 2].map(|axis| number(&config["input_size"][axis]).unwrap_or(224)))?;
        let usual = Recipe::imagenet(size, config["crop_pct"].as_f64().unwrap_or(0.875));
        Ok(Recipe {
            keeps_shape: config["crop_mode"] != "squash",
            filter: if config["interpolation"] == "bicubic" { FilterType::CatmullRom } else { usual.filter },
            mean: colours(&config["mean"]).unwrap_or(usual.mean),
            deviation: colours(&config["std"]).unwrap_or(usual.deviation),
            ..usual
        })
    }

    fn transformers(model: &Model, config: &Value) -> Result<Recipe> {
        ensure!(config["do_flip_channel_order"] != true, "models that take BGR are not supported");
        let sides = |value: &Value| {
            let square = number(value).or(number(&value["shortest_edge"])).map(|side| [side; 2]);
            square.or_else(|| Some([number(&value["height"])?, number(&value["width"])?]))
        };
        let (resize, crop) = (sides(&config["size"]).unwrap_or([224; 2]), sides(&config["crop_size"]));
        let crop = crop.filter(|_| config["do_center_crop"] != false);
        // ConvNeXt's processor, which ResNets share, crops by a share, but squashes from 384 up.
        let share = config["crop_pct"].as_f64().filter(|_| resize[0] < 384);
        let usual = Recipe::imagenet(image_size(model, crop.unwrap_or(resize))?, share.unwrap_or(1.0));
        let (mean, deviation) = match config["do_normalize"].as_bool() {
            Some(false) => ([0.0; 3], [1.0; 3]),
            _ => {
                (colours(&config["image_mean"]).unwrap_or([0.5; 3]), colours(&config["image_std"]).unwrap_or([0.5; 3]))
            }
        };
        let gain = if config["do_rescale"] == false {
            255.0
        } else {
            config["rescale_factor"].as_f64().map_or(1.0, |factor| factor * 255.0)
        };
        Ok(Recipe {
            scaled: if crop.is_some() && share.is_none() { resize } else { usual.scaled },
            keeps_shape: share.is_some() || crop.is_some() && config["size"]["height"].is_null(),
            round: f64::floor,
            filter: if config["resample"] == 3 { FilterType::CatmullRom } else { usual.filter },
            mean: mean.map(|mean| mean / gain as f32),
            deviation: deviation.map(|deviation| deviation / gain as f32),
            ..usual
        })
    }

    /// The input's pixels, as [height, width, 3].
    fn scale(&self, frame: Frame) -> Vec<u8> {
        let whole = [frame.height(), frame.width()];
        let part =
            whole.map(|side| if self.keeps_shape { side.min(MAX_ASPECT * whole[0].min(whole[1])) } else { side });
        let [top, left] = [0, 1].map(|axis| (whole[axis] - part[axis]) / 2);
        let pixel = |x: u32, y: u32| Rgb(frame.row(top + y as usize)[left + x as usize]);
        let photo = RgbImage::from_fn(part[1] as u32, part[0] as u32, pixel);
        let tight = usize::from(self.scaled[0] * part[1] < self.scaled[1] * part[0]);
        let scaled =
            if self.keeps_shape { part.map(|side| side * self.scaled[tight] / part[tight]) } else { self.scaled };
        let photo = imageops::resize(&photo, scaled[1] as u32, scaled[0] as u32, self.filter);
        let [top, left] = [0, 1].map(|axis| (self.round)((scaled[axis] - self.size[axis]) as f64 / 2.0) as u32);
        imageops::crop_imm(&photo, left, top, self.size[1] as u32, self.size[0] as u32).to_image().into_raw()
    }
}
