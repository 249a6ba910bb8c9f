//! The extent and the shape of a value.

/// Rows and columns. A 1D field is one row, and the rows of a 3D field are its first two axes together.
pub type Extent = [usize; 2];

pub const ONE_CELL: Extent = [1, 1];

/// Lifts one value for each spatial axis to rows and columns. A 1D model's missing axis gets `missing`.
/// In 3D this serves only convolutions, whose values are the same on each axis.
pub fn lift<T: Copy>(axes: &[T], missing: T) -> [T; 2] {
    match *axes {
        [.., rows, columns] => [rows, columns],
        [columns] => [missing, columns],
        [] => unreachable!("a validated model has a spatial axis"),
    }
}

pub fn extent_of(grid: &[usize]) -> Extent {
    let (rows, columns) = grid.split_at(grid.len() - 1);
    [rows.iter().product(), columns[0]]
}

pub fn cells(extent: Extent) -> usize {
    extent[0] * extent[1]
}

/// One sample of a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub channels: usize,
    pub extent: Extent,
}

impl Shape {
    pub fn elements(self) -> usize {
        self.channels * cells(self.extent)
    }

    /// The spatial axes of a graph's input or output, in a prediction on `grid`. In 3D the first two are the grid's.
    pub fn sides(self, grid: &[usize]) -> Vec<usize> {
        match grid.len() {
            3 if self.extent == ONE_CELL => vec![1; 3],
            3 => vec![grid[0], grid[1], self.extent[1]],
            axes => self.extent[2 - axes..].to_vec(),
        }
    }
}
