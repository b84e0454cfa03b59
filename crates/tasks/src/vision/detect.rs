//! Objects and their boxes, from YOLOv8 and YOLO11 files.

use std::collections::BTreeMap;
use std::path::Path;

use tilewright_hub::Hub;
use tilewright_onnx::{Model, Options};
use tilewright_tensor::{DType, Device, Keep, Tensor, ensure};

use super::letterbox::Letterbox;
use super::{Frame, image_input, image_size, names, run};
use crate::Result;
use crate::files::{Files, fixed};

const USUAL_SIZE: [usize; 2] = [640, 640];
const USUAL_STRIDE: usize = 32;

/// Which boxes are kept. The defaults are those of `ultralytics`.
#[derive(Clone, Copy, Debug)]
pub struct DetectOptions {
    /// A box's confidence must be above this.
    pub confidence: f32,
    /// A box goes if its intersection over union with a better one of its class is above this.
    pub iou: f32,
    /// The most boxes in a frame.
    pub max_detections: usize,
}

impl Default for DetectOptions {
    fn default() -> Self {
        DetectOptions { confidence: 0.25, iou: 0.7, max_detections: 300 }
    }
}

/// One object.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct Detection {
    /// Its class's number.
    pub class: usize,
    /// That class's name, or its number if the file has no names.
    pub name: String,
    /// From 0 to 1.
    pub confidence: f32,
    /// Left, top, right and bottom, in the frame's pixels.
    #[serde(rename = "box")]
    pub corners: [f32; 4],
}

/// A detection model with its scaling and its choice of boxes. Threads can share one, and [`overlap`](crate::overlap())
/// then keeps the device busy while other frames are decoded and scaled.
pub struct Detector {
    model: Model,
    device: Device,
    names: BTreeMap<usize, String>,
    size: [usize; 2],
    /// There is one if the model takes any multiple of it, so that bars can be narrow.
    stride: Option<usize>,
}

/// Corners, confidence and class.
type Candidate = [f32; 6];

impl Detector {
    /// Opens an ONNX file, here or on the hub.
    pub fn load(hub: &Hub, model: impl AsRef<Path>, device: &Device, options: Options) -> Result<Detector> {
        let model = Files::open(hub, model.as_ref())?.model(device, options)?;
        let (input, metadata) = (image_input(&model)?, model.metadata());
        let task = metadata.get("task").map_or("detect", |task| task);
        ensure!(task == "detect", "the model's task is `{task}`, not `detect`");
        let stride = metadata.get("stride").and_then(|text| text.parse().ok()).filter(|&stride| stride > 0);
        let stride = fixed(input, 2).or(fixed(input, 3)).is_none().then_some(stride.unwrap_or(USUAL_STRIDE));
        Ok(Detector {
            names: names(&model)?,
            size: image_size(&model, USUAL_SIZE)?,
            stride,
            device: device.clone(),
            model,
        })
    }

    /// The objects in a frame, the most confident first.
    pub fn detect(&self, frame: Frame, options: &DetectOptions) -> Result<Vec<Detection>> {
        for (what, value) in [("confidence", options.confidence), ("IoU", options.iou)] {
            ensure!((0.0..=1.0).contains(&value), "the {what} threshold must be from 0 to 1, not {value}");
        }
        let letterbox = Letterbox::new([frame.height(), frame.width()], self.size, self.stride);
        // Bytes cross the bus, and become floats on the device.
        let pixels = Tensor::from_vec(letterbox.fill(frame), [letterbox.size[0], letterbox.size[1], 3]);
        let (candidates, is_final) = self.candidates(run(&self.model, &(pixels.cast(DType::F32) / 255.0))?)?;
        let values = candidates.to(&self.device)?.to_vec::<f32>()?;
        ensure!(
            !values.iter().any(|value| value.is_nan()),
            "the model's output is not a number: its weights are damaged, or overflow this precision"
        );
        let mut candidates: Vec<Candidate> =
            values.as_chunks().0.iter().filter(|row| row[4] > options.confidence).copied().collect();
        candidates.sort_by(|a, b| b[4].total_cmp(&a[4]));
        let kept = suppress(candidates, if is_final { f32::INFINITY } else { options.iou }, options.max_detections);
        let describe = |[left, top, right, bottom, confidence, class]: Candidate| {
            let (class, corners) = (class as usize, letterbox.restore([left, top, right, bottom]));
            Detection { class, name: self.names.get(&class).cloned().unwrap_or(class.to_string()), confidence, corners }
        };
        Ok(kept.into_iter().map(describe).collect())
    }

    /// A [`Candidate`] for each anchor, and whether the model has already chosen among them.
    fn candidates(&self, output: Tensor) -> Result<(Tensor, bool)> {
        let (shape, classes) = (output.shape(), self.names.len());
        if let [_, 6] = shape {
            return Ok((output, true));
        }
        let fits = matches!(*shape, [rows, anchors] if rows > 4 && if classes > 0 { rows == 4 + classes } else { rows < anchors });
        ensure!(fits, "the model gives {shape:?} for an image, but YOLOv8 and YOLO11 give [4 + classes, anchors]");
        let (centres, halves, scores) = (output.slice(0, 0..2), output.slice(0, 2..4) / 2.0, output.slice(0, 4..));
        let rows =
            [&centres - &halves, &centres + &halves, scores.max(Keep(0)), scores.argmax(Keep(0)).cast(DType::F32)];
        Ok((Tensor::concat(&rows, 0).transpose(0, 1), false))
    }
}

/// Keeps each candidate, from the best down, that no kept one of its class overlaps by more than `iou`.
fn suppress(candidates: Vec<Candidate>, iou: f32, most: usize) -> Vec<Candidate> {
    let area = |a: &Candidate| (a[2] - a[0]) * (a[3] - a[1]);
    let overlaps = |a: &Candidate, b: &Candidate| {
        let side = |axis: usize| (a[axis + 2].min(b[axis + 2]) - a[axis].max(b[axis])).max(0.0);
        let shared = side(0) * side(1);
        shared / (area(a) + area(b) - shared) > iou
    };
    let mut kept = Vec::new();
    for candidate in candidates {
        if kept.len() < most
            && !kept.iter().any(|better: &Candidate| better[5] == candidate[5] && overlaps(better, &candidate))
        {
            kept.push(candidate);
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_kept_box_of_the_same_class_suppresses() {
        let at = |left: f32, class| [left, 0.0, left + 10.0, 10.0, 0.5, class];
        // Neighbours overlap by 2/3, and the first and third by 3/7.
        let boxes = vec![at(0.0, 0.0), at(2.0, 0.0), at(4.0, 0.0), at(0.0, 1.0)];
        assert_eq!(super::suppress(boxes.clone(), 0.5, 9), [boxes[0], boxes[2], boxes[3]]);
        assert_eq!(super::suppress(boxes.clone(), 0.7, 3), boxes[..3]);
    }
}
