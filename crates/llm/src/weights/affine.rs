//! MLX's affine format, in which each matrix is three tensors: `weight`, `scales` and `biases`.

use std::collections::BTreeMap;

use serde_json::Value;
use tilewright_tensor::Tensor;

use crate::keys::{Keys, Outcome, merged};

/// Makes one packed `weight` of each such three. `quantization` is the config's entry, in which a matrix may have
/// settings of its own.
pub fn join(tensors: &mut BTreeMap<String, Tensor>, quantization: &Value) -> Outcome<()> {
    let names: Vec<String> = tensors.keys().filter_map(|name| Some(name.strip_suffix(".scales")?.into())).collect();
    for name in names {
        let common = serde_json::json!({ "bits": quantization["bits"], "mode": quantization["mode"] });
        let settings = merged([&common, &quantization[&name]]);
        match (settings.optional("mode")?.unwrap_or("affine"), settings.required::<u8>("bits")?) {
            ("affine", bits @ (4 | 8)) => {
                let [codes, scales, biases] = ["weight", "scales", "biases"].map(|word| {
                    tensors.remove(&format!("{name}.{word}")).ok_or(format!("the weights lack `{name}.{word}`"))
                });
                let packed = Tensor::from_affine(&codes?, &scales?, &biases?, bits.into());
                packed.check().map_err(|error| format!("`{name}`: {error}"))?;
                tensors.insert(format!("{name}.weight"), packed);
            }
            (mode, bits) => {
                return Err(format!(
                    "`{name}` is in MLX's {bits}-bit {mode} format; 4- and 8-bit affine are supported"
                ));
            }
        }
    }
    Ok(())
}
