//! The model file: safetensors, with the manifest and a checksum in its metadata.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use half::f16;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use super::Weights;
use super::manifest::{FORMAT, Manifest};
use super::migration::migrated;
use crate::domain::Array;
use crate::error::{Error, Result, ensure, fail};

const MANIFEST_KEY: &str = "atca.manifest";
const CHECKSUM_KEY: &str = "atca.crc32";
/// The header is the manifest and the list of tensors.
const MAX_HEADER_BYTES: u64 = 1 << 24;

/// CRC-32 of the manifest's text and then of each tensor's stored bytes, in the order of their names.
fn checksum(manifest: &str, tensors: &BTreeMap<String, TensorView<'_>>) -> String {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(manifest.as_bytes());
    tensors.values().for_each(|tensor| hasher.update(tensor.data()));
    format!("{:08x}", hasher.finalize())
}

/// Looks at the header's length first, so that a large file of another kind is not read.
pub fn open(path: &Path) -> Result<(Manifest, Weights)> {
    let mut file = File::open(path).map_err(Error::io(path))?;
    let mut bytes = Vec::new();
    file.by_ref().take(9).read_to_end(&mut bytes).map_err(Error::io(path))?;
    let Some((&length, b"{")) = bytes.split_first_chunk() else {
        let is_pickle = matches!(bytes[..], [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, 1..=255, ..]);
        ensure!(
            !is_pickle,
            Model,
            "it is an archive or a pickle, as PyTorch saves, which atca never loads; convert it with atca.export"
        );
        fail!(Model, "the model file is truncated, or is not a safetensors file; make one with atca.export")
    };
    let length = u64::from_le_bytes(length);
    ensure!(length <= MAX_HEADER_BYTES, Model, "the manifest has {length} bytes, over the limit of {MAX_HEADER_BYTES}");
    file.read_to_end(&mut bytes).map_err(Error::io(path))?;
    read(&bytes)
}

pub fn read(bytes: &[u8]) -> Result<(Manifest, Weights)> {
    let unreadable = |cause| {
        Error::Model(format!("the model file is truncated, or is not a safetensors file ({cause}); export it again"))
    };
    let (_, header) = SafeTensors::read_metadata(bytes).map_err(unreadable)?;
    let entry = |key: &str| header.metadata().as_ref().and_then(|metadata| metadata.get(key));
    let (Some(text), Some(stored_checksum)) = (entry(MANIFEST_KEY), entry(CHECKSUM_KEY)) else {
        fail!(Model, "this safetensors file has no atca manifest; make one with atca.export")
    };
    check_format(text)?;

    let tensors = BTreeMap::from_iter(SafeTensors::deserialize(bytes).map_err(unreadable)?.tensors());
    let mut weights = Weights::new();
    for (name, tensor) in &tensors {
        let values = match tensor.dtype() {
            Dtype::F32 => tensor.data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect(),
            Dtype::F16 => tensor.data().as_chunks().0.iter().map(|&bytes| f16::from_le_bytes(bytes).into()).collect(),
            other => fail!(Model, "the tensor `{name}` is {other:?}; it must be F32 or F16"),
        };
        weights.insert(name.clone(), Arc::new(Array::new(tensor.shape(), values)?));
    }
    ensure!(checksum(text, &tensors) == *stored_checksum, Model, "the model file is damaged: its checksum is wrong");
    let manifest = serde_json::from_str(text).and_then(|keys| migrated(keys, &mut weights));
    Ok((manifest.map_err(invalid_manifest)?, weights))
}

/// Reads the version alone, since a newer manifest may not parse.
fn check_format(text: &str) -> Result<()> {
    #[derive(serde::Deserialize)]
    struct Versioned {
        format: u64,
    }
    let Versioned { format } = serde_json::from_str(text).map_err(invalid_manifest)?;
    ensure!(
        (1..=FORMAT).contains(&format),
        Model,
        "the model has format {format}, and this atca reads formats 1 to {FORMAT}; upgrade atca"
    );
    Ok(())
}

fn invalid_manifest(cause: serde_json::Error) -> Error {
    Error::Model(format!("the manifest is not valid: {cause}"))
}

/// A tensor's type and bytes in a file. It is F16 if that holds every value exactly.
fn stored(tensor: &Array) -> (Dtype, Vec<u8>) {
    let values = tensor.values().iter();
    if values.clone().all(|&value| f16::from_f32(value).to_f32() == value) {
        (Dtype::F16, values.flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect())
    } else {
        (Dtype::F32, bytemuck::cast_slice(tensor.values()).to_vec())
    }
}

pub fn write(manifest: &Manifest, weights: &Weights) -> std::io::Result<Vec<u8>> {
    let text = serde_json::to_string(manifest)?;
    let contents = Vec::from_iter(weights.values().map(|tensor| stored(tensor)));
    let mut tensors = BTreeMap::new();
    for ((name, tensor), (dtype, bytes)) in weights.iter().zip(&contents) {
        let view = TensorView::new(*dtype, tensor.shape().to_vec(), bytes).map_err(std::io::Error::other)?;
        tensors.insert(name.clone(), view);
    }
    let metadata = HashMap::from([(CHECKSUM_KEY.into(), checksum(&text, &tensors)), (MANIFEST_KEY.into(), text)]);
    safetensors::serialize(tensors, Some(metadata)).map_err(std::io::Error::other)
}
