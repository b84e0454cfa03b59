use std::path::Path;

use serde_json::json;
use tilewright_tasks::{Classifier, DetectOptions, Detector, Frame, Hub, Photo, Result, overlap};
use tilewright_tensor::Device;

use crate::fixture::{NAMES, classifier, detector, encoder};
use crate::{assert_close, assert_refused, devices};

fn hub() -> Hub {
    Hub { offline: true, ..Hub::from_env() }
}

fn load(folder: &Path, device: &Device) -> Result<Detector> {
    Detector::load(&hub(), folder, device, Default::default())
}

pub fn detects(device: &Device) {
    // Shrunk four times, it lies between bars of 8 rows.
    let (detector, pixels) = (load(detector(&[NAMES]).path(), device).unwrap(), [0, 255, 0].repeat(128 * 64));
    let (frame, usual, green) =
        (Frame::new(&pixels, 128, 64).unwrap(), DetectOptions::default(), (1.0 + 114.0 / 255.0) / 2.0);
    let found = detector.detect(frame, &usual).unwrap();
    assert!(found.iter().all(|detection| (detection.class, &*detection.name) == (1, "it's green")));
    let numbers = found.iter().flat_map(|detection| detection.corners.into_iter().chain([detection.confidence]));
    assert_close(&Vec::from_iter(numbers), &[32.0, 16.0, 96.0, 48.0, green, 0.0, 0.0, 24.0, 16.0, 0.8 * green], 1e-5);
    let options = [
        DetectOptions { iou: 0.9, ..usual },
        DetectOptions { confidence: 0.6, ..usual },
        DetectOptions { max_detections: 0, ..usual },
    ];
    assert_eq!(options.map(|options| detector.detect(frame, &options).unwrap().len()), [3, 1, 0]);
    assert_refused(detector.detect(frame, &DetectOptions { confidence: f32::NAN, ..usual }), "from 0 to 1");

    let mut photo = Photo::from(frame);
    photo.draw(&found);
    assert!(photo.frame().row(47)[60] != [0, 255, 0] && photo.frame().row(40)[60] == [0, 255, 0]);

    let frames: Vec<_> =
        (0..12).map(|index| [[255, 0, 0], [0, 255, 0], [0, 0, 255]][index % 3].repeat(1 + 9 * index)).collect();
    let (work, mut names) =
        (|pixels: &Vec<u8>| detector.detect(Frame::new(pixels, 1, pixels.len() / 3)?, &usual), Vec::new());
    overlap(&frames, 4, work, |found| found.map(|found| names.push(found[0].name.clone()))).unwrap();
    assert_eq!(names, ["red", "it's green", "blå"].repeat(4));
}

#[test]
fn boxes_come_in_the_frames_own_pixels() {
    devices().iter().for_each(detects);
}

pub fn classifies(device: &Device) {
    // The blue ends are cropped away.
    let row = [[0, 0, 255].repeat(20), [255, 51, 0].repeat(60), [0, 0, 255].repeat(20)].concat();
    let (folder, pixels) = (classifier(&[]), row.repeat(40));
    let frame = Frame::new(&pixels, 100, 40).unwrap();
    let check = |folder: &Path, scores: [f32; 3], name: &str| {
        let classes = Classifier::load(&hub(), folder, device, Default::default()).unwrap().classify(frame, 9).unwrap();
        assert_eq!((&*classes[0].name, Vec::from_iter(classes.iter().map(|class| class.class))), (name, vec![0, 1, 2]));
        let want = scores.map(|score| score.exp() / scores.map(f32::exp).iter().sum::<f32>());
        assert_close(&Vec::from_iter(classes.iter().map(|class| class.confidence)), &want, 1e-4);
    };
    check(folder.path(), [0.515 / 0.229, -0.256 / 0.224, -0.406 / 0.225], "0");
    check(classifier(&[NAMES, ("task", "classify")]).path(), [1.0, 0.2, 0.0], "red");
    let config = json!({ "label_names": ["r", "g", "b"], "pretrained_cfg": { "mean": [0, 0, 0], "std": [0.5, 1, 1] } });
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    check(folder.path(), [2.0, 0.2, 0.0], "r");
}

#[test]
fn a_photo_is_prepared_as_the_models_files_say() {
    devices().iter().for_each(classifies);
}

#[test]
fn a_model_for_something_else_is_refused() {
    let (device, pixels) = (Device::cpu().unwrap(), [0; 3 * 5000]);
    let frame = Frame::new(&pixels, 5000, 1).unwrap();
    let detect = |folder: &Path| load(folder, &device)?.detect(frame, &DetectOptions::default());
    assert_refused(detect(encoder("batch,length").path()), "not one float image");
    assert_refused(detect(classifier(&[]).path()), "[4 + classes, anchors]");
    assert_refused(detect(detector(&[("names", "{0: 'one'}")]).path()), "[4 + classes, anchors]");
    assert_refused(detect(detector(&[("task", "pose")]).path()), "`pose`");
    assert_refused(detect(detector(&[("names", "red, green")]).path()), "`names`");
    let open = |folder: &Path| Classifier::load(&hub(), folder, &device, Default::default()).unwrap();
    assert_refused(open(detector(&[]).path()).classify(frame, 1), "a score for each class");
    assert_refused(open(classifier(&[]).path()).with_names(["one"]).classify(frame, 1), "1 names for 3 classes");
}
