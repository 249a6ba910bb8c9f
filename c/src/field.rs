//! A caller's array, in any of four orders.

use atca::{DeviceArray, Error, Result};

/// `u[sample][channel][x][y]`, which is the engine's own order and needs no copy.
pub const ATCA_ORDER_C: i32 = 0;
/// `u[sample][x][y][channel]`.
pub const ATCA_ORDER_C_CHANNELS_LAST: i32 = 1;
/// Fortran's `u(x, y, channel, sample)`.
pub const ATCA_ORDER_FORTRAN: i32 = 2;
/// Fortran's `u(channel, x, y, sample)`.
pub const ATCA_ORDER_FORTRAN_CHANNELS_FIRST: i32 = 3;

/// The host's memory.
pub const ATCA_MEMORY_HOST: i32 = 0;
/// The memory of the engine's GPU, in its primary context.
pub const ATCA_MEMORY_DEVICE: i32 = 1;

/// Another order is copied in squares of this side, which stay in the L1 cache.
const TILE: usize = 16;

/// A batch of fields of floats, with no gaps between them.
#[repr(C)]
pub struct Field {
    /// The first value.
    pub data: *mut f32,
    /// The fields in the batch. Zero stands for one.
    pub samples: usize,
    /// The values in each cell.
    pub channels: usize,
    /// The cells along x, y and z, and zero for an axis that the model lacks.
    pub sides: [usize; 3],
    /// One of `ATCA_ORDER_*`.
    pub order: i32,
    /// One of `ATCA_MEMORY_*`.
    pub memory: i32,
}

/// A field that has been checked.
pub struct Layout {
    pub data: *mut f32,
    /// `[sample, channel, *space]`.
    pub shape: Vec<usize>,
    /// They are `None` in the engine's own order.
    strides: Option<Vec<usize>>,
    pub count: usize,
    pub is_on_device: bool,
}

impl Layout {
    pub fn of(field: &Field, name: &str) -> Result<Self> {
        let refuse = |cause: &str| Err(Error::Input(format!("`{name}` {cause}")));
        if field.data.is_null() || !field.data.is_aligned() {
            return refuse("has a null or misaligned pointer as its data");
        }
        let axes = field.sides.iter().rposition(|&side| side > 0).map_or(0, |last| last + 1);
        let shape = [&[field.samples.max(1), field.channels], &field.sides[..axes]].concat();
        let bytes = shape.iter().try_fold(size_of::<f32>(), |bytes, &length| bytes.checked_mul(length));
        let Some(bytes) = bytes.filter(|&bytes| axes > 0 && (1..=isize::MAX as usize).contains(&bytes)) else {
            return refuse(&format!("has the shape {shape:?}, which is empty or too large"));
        };
        let space = 2..shape.len();
        // The axes of one sample, from the fastest to the slowest.
        let order: Vec<usize> = match field.order {
            ATCA_ORDER_C => space.rev().chain([1]).collect(),
            ATCA_ORDER_C_CHANNELS_LAST => [1].into_iter().chain(space.rev()).collect(),
            ATCA_ORDER_FORTRAN => space.chain([1]).collect(),
            ATCA_ORDER_FORTRAN_CHANNELS_FIRST => [1].into_iter().chain(space).collect(),
            _ => return refuse("has an unknown order"),
        };
        let is_own = order.iter().filter(|&&axis| shape[axis] > 1).is_sorted_by(|faster, slower| faster > slower);
        let mut strides = vec![0; shape.len()];
        strides[0] = order.iter().fold(1, |stride, &axis| {
            strides[axis] = stride;
            stride * shape[axis]
        });
        if ![ATCA_MEMORY_HOST, ATCA_MEMORY_DEVICE].contains(&field.memory) {
            return refuse("has an unknown kind of memory");
        }
        let is_on_device = field.memory == ATCA_MEMORY_DEVICE;
        Ok(Self {
            data: field.data,
            shape,
            strides: (!is_own).then_some(strides),
            count: bytes / size_of::<f32>(),
            is_on_device,
        })
    }

    pub fn has_own_order(&self) -> bool {
        self.strides.is_none()
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.data < other.data.wrapping_add(other.count) && other.data < self.data.wrapping_add(self.count)
    }

    pub fn on_device(&self) -> Result<DeviceArray> {
        self.strides
            .clone()
            .into_iter()
            .try_fold(DeviceArray::new(self.data as u64, &self.shape[..]), DeviceArray::strided)
    }

    /// Calls `copy` with the place of each value in the engine's order, and its place in this one.
    pub fn for_each_value(&self, mut copy: impl FnMut(usize, usize)) {
        let Some(strides) = &self.strides else { return (0..self.count).for_each(|index| copy(index, index)) };
        // The first and the last axis of space are tiled, and a third lies between them.
        let (sides, steps) = match (&self.shape[2..], &strides[2..]) {
            (&[last], &[step]) => ([1, 1, last], [0, 0, step]),
            (&[first, last], &[outer, inner]) => ([first, 1, last], [outer, 0, inner]),
            (sides, steps) => ([sides[0], sides[1], sides[2]], [steps[0], steps[1], steps[2]]),
        };
        let channels = self.shape[1];
        let tiles = |side: usize| (0..side).step_by(TILE).map(move |start| start..side.min(start + TILE));
        for (sample, middle) in (0..self.shape[0]).flat_map(|sample| (0..sides[1]).map(move |middle| (sample, middle)))
        {
            for (rows, columns) in
                tiles(sides[0]).flat_map(|rows| tiles(sides[2]).map(move |columns| (rows.clone(), columns)))
            {
                for channel in 0..channels {
                    for row in rows.clone() {
                        let own = (((sample * channels + channel) * sides[0] + row) * sides[1] + middle) * sides[2];
                        let theirs = sample * strides[0] + channel * strides[1] + row * steps[0] + middle * steps[1];
                        columns.clone().for_each(|column| copy(own + column, theirs + column * steps[2]));
                    }
                }
            }
        }
    }
}
