//! The names of a dataset's dimensions, from NetCDF-4's ids or from HDF5's labels and scales.

use std::collections::{BTreeMap, BTreeSet};

use rust_hdf5::{DatatypeMessage, H5Dataset};

use super::{Entry, element};
use crate::data::store::{Attribute, Variable};

/// NetCDF-4 stores a dimension that has no coordinate as a dataset of zeros, whose `NAME` begins so.
pub const PLACEHOLDER: &str = "This is a netCDF dimension but not a netCDF variable";

pub fn is_placeholder(entry: &Entry) -> bool {
    entry.attributes.get("NAME").and_then(Attribute::text).is_some_and(|name| name.starts_with(PLACEHOLDER))
}

fn is_scale(entry: &Entry) -> bool {
    entry.attributes.get("CLASS").and_then(Attribute::text) == Some("DIMENSION_SCALE")
}

fn numbers<'a>(entry: &'a Entry, name: &str) -> &'a [f64] {
    entry.attributes.get(name).map_or(&[], Attribute::numbers)
}

/// A dataset whose name is that of a dimension.
struct Scale {
    name: String,
    /// The group's name, with its slash.
    group: String,
    /// It is zero for the placeholder of an unlimited dimension.
    length: usize,
    id: Option<f64>,
}

/// The scale on each axis of one dataset.
type Attached<'a> = BTreeMap<usize, &'a Scale>;

pub fn name_all(arrays: &mut [(Entry, Variable)]) {
    let scale = |(entry, variable): &(Entry, Variable)| {
        let scale = Scale {
            name: variable.leaf().to_owned(),
            group: variable.group().to_owned(),
            length: *variable.shape.first()?,
            id: numbers(entry, "_Netcdf4Dimid").first().copied(),
        };
        Some((scale, entry.dataset.as_ref().and_then(users).unwrap_or_default()))
    };
    let scales = Vec::from_iter(arrays.iter().filter(|(entry, _)| is_scale(entry)).filter_map(scale));
    let mut attachments = BTreeMap::<&[u8], Attached<'_>>::new();
    for (scale, users) in &scales {
        for (reference, axis) in users {
            attachments.entry(reference).or_default().insert(*axis, scale);
        }
    }

    for (entry, variable) in arrays {
        let rank = variable.shape.len();
        let with_id = |&id: &f64| {
            let mut visible = scales.iter().map(|(scale, _)| scale).filter(|one| variable.name.starts_with(&one.group));
            visible.rfind(|scale| scale.id == Some(id)).map(|scale| scale.name.clone())
        };
        let by_id = numbers(entry, "_Netcdf4Coordinates").iter().map(with_id).collect::<Option<Vec<_>>>();
        let labels = entry.attributes.get("DIMENSION_LABELS").map_or(&[][..], Attribute::texts);
        if let Some(names) = by_id.filter(|names| names.len() == rank) {
            variable.dimensions = names;
        } else if labels.len() == rank {
            variable.dimensions = labels.to_vec();
        } else if is_scale(entry) && rank == 1 {
            variable.dimensions = vec![variable.leaf().to_owned()];
        } else if entry.dataset.as_ref().is_some_and(|dataset| dataset.attr("DIMENSION_LIST").is_ok()) {
            let mut readings = by_shape(attachments.values(), &variable.shape);
            variable.dimensions_in_doubt = readings.len() > 1;
            variable.dimensions = readings.pop_first().filter(|_| readings.is_empty()).unwrap_or_default();
        }
    }
}

/// The datasets that a scale is attached to, each as the bytes of a reference to it and the axis.
fn users(scale: &H5Dataset) -> Option<Vec<(Vec<u8>, usize)>> {
    let list = scale.attr("REFERENCE_LIST").ok()?;
    let datatype = list.datatype().ok()?;
    let DatatypeMessage::Compound { members, .. } = &datatype else { return None };
    let [reference, axis] = members.as_slice() else { return None };
    let user = |record: &[u8]| {
        let [reference_bytes, axis_bytes] = [reference, axis]
            .map(|member| record.get(member.offset as usize..)?.get(..member.datatype.element_size() as usize));
        let axis = *element(&axis.datatype)?.numbers(axis_bytes?).ok()?.first()?;
        Some((reference_bytes?.to_vec(), axis as usize))
    };
    list.read_raw().ok()?.chunks_exact(datatype.element_size() as usize).map(user).collect()
}

/// The names that the scales may give a dataset of this shape. The library cannot say which dataset such a reference
/// is to, so each set of scales that has the dataset's lengths is a reading, unless another covers more axes.
fn by_shape<'a>(attachments: impl Iterator<Item = &'a Attached<'a>>, shape: &[usize]) -> BTreeSet<Vec<String>> {
    let fits = |(&axis, scale): (&usize, &&Scale)| shape.get(axis).is_some_and(|&all| [0, all].contains(&scale.length));
    let fitting = Vec::from_iter(attachments.filter(|attached| attached.iter().all(fits)));
    let most = fitting.iter().map(|attached| attached.len()).max();
    let names = |attached: &Attached<'_>| {
        (0..shape.len()).map(|axis| attached.get(&axis).map_or(String::new(), |scale| scale.name.clone())).collect()
    };
    fitting.into_iter().filter(|attached| Some(attached.len()) == most).map(names).collect()
}
