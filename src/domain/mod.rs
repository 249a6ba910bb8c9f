//! What every other layer speaks in: arrays, shapes, patches and precisions.

mod array;
mod device_array;
mod difference;
mod field_kind;
mod input_layout;
mod patches;
mod precision;
mod region;
mod shape;

pub use array::{Array, Borrowed, check_shape, element_count, first_not_finite, pieces};
pub use device_array::{DeviceArray, MAX_RANK};
pub use difference::Difference;
pub use field_kind::FieldKind;
pub use input_layout::InputLayout;
pub use patches::{Patch, PatchGrid, Sparse};
pub use precision::Precision;
pub use region::Region;
pub use shape::{
    AXES, Extent, NO_MARGIN, ONE_CELL, Shape, cells, extent_of, index_of, lift, position_of, positions, wrapped,
};
