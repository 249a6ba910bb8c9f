//! The model file: safetensors, with the manifest and a checksum in its metadata.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use super::Weights;
use super::manifest::{FORMAT, Manifest};
use crate::domain::Array;
use crate::error::{Error, Result, ensure, fail};

const MANIFEST_KEY: &str = "atca.manifest";
const CHECKSUM_KEY: &str = "atca.crc32";
/// The header is the manifest and the list of tensors.
const MOST_HEADER_BYTES: u64 = 1 << 24;

/// CRC-32 of the manifest's text and then of each tensor's bytes, in the order of their names.
fn checksum(manifest: &str, weights: &Weights) -> String {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(manifest.as_bytes());
    weights.values().for_each(|tensor| hasher.update(bytemuck::cast_slice(tensor.values())));
    format!("{:08x}", hasher.finalize())
}

/// Looks at the header's length first, so that a large file of another kind is not read.
pub fn open(path: &Path) -> Result<(Manifest, Weights)> {
    let (mut file, mut bytes) = (File::open(path).map_err(Error::io(path))?, Vec::new());
    file.by_ref().take(9).read_to_end(&mut bytes).map_err(Error::io(path))?;
    let Some((&length, b"{")) = bytes.split_first_chunk() else {
        fail!(Model, "the model file is truncated, or is not a safetensors file; make one with atca.export")
    };
    let length = u64::from_le_bytes(length);
    ensure!(
        length <= MOST_HEADER_BYTES,
        Model,
        "the manifest has {length} bytes, over the limit of {MOST_HEADER_BYTES}"
    );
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

    let mut weights = Weights::new();
    for (name, tensor) in SafeTensors::deserialize(bytes).map_err(unreadable)?.iter() {
        ensure!(tensor.dtype() == Dtype::F32, Model, "the tensor `{name}` is {:?}; it must be F32", tensor.dtype());
        let values = tensor.data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect();
        weights.insert(name.to_owned(), Arc::new(Array::new(tensor.shape(), values)?));
    }
    ensure!(checksum(text, &weights) == *stored_checksum, Model, "the model file is damaged: its checksum is wrong");
    Ok((serde_json::from_str(text).map_err(invalid_manifest)?, weights))
}

/// Reads the version alone, since a newer manifest may not parse.
fn check_format(text: &str) -> Result<()> {
    #[derive(serde::Deserialize)]
    struct Versioned {
        format: u64,
    }
    let Versioned { format } = serde_json::from_str(text).map_err(invalid_manifest)?;
    ensure!(
        format == FORMAT,
        Model,
        "the model has format {format}, and this atca reads format {FORMAT}; upgrade atca"
    );
    Ok(())
}

fn invalid_manifest(cause: serde_json::Error) -> Error {
    Error::Model(format!("the manifest is not valid: {cause}"))
}

pub fn write(manifest: &Manifest, weights: &Weights) -> std::io::Result<Vec<u8>> {
    let text = serde_json::to_string(manifest)?;
    let metadata = HashMap::from([(CHECKSUM_KEY.into(), checksum(&text, weights)), (MANIFEST_KEY.into(), text)]);
    let views = weights.iter().map(|(name, tensor)| {
        Ok((name, TensorView::new(Dtype::F32, tensor.shape().to_vec(), bytemuck::cast_slice(tensor.values()))?))
    });
    let views: Result<Vec<_>, _> = views.collect();
    views.and_then(|views| safetensors::serialize(views, Some(metadata))).map_err(std::io::Error::other)
}
