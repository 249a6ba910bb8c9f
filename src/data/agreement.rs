//! Holds a file's cells, sides, times and fixed numbers against those that a model was trained on.

use super::findings::Findings;
use super::metadata::Coordinate;
use super::parameters::Parameters;
use super::requirements::{Needs, Purpose, SLACK, Scale};
use super::set::DataSet;
use super::units::{factor, quantity, rounded};
use crate::error::{Result, fail};
use crate::model::description::Boundary;
use crate::model::scales::{DX_OVER_DT, LENGTH, LENGTHS};

/// Lengths that differ by less than this share are the same. Coordinates are often stored with few digits.
const LENGTH_SLACK: f64 = 10.0 * SLACK;

pub struct Agreement<'a> {
    pub needs: &'a Needs,
    pub data: &'a DataSet,
    pub findings: &'a mut Findings,
}

impl Agreement<'_> {
    /// Returns the parameters that tell the engine of the file's own lengths and time step.
    pub fn check(&mut self, purpose: Purpose, stated: &Parameters) -> Result<Vec<(&'static str, f64)>> {
        self.directions();
        self.sides();
        self.fixed_numbers(stated);
        let derived = match self.needs.scale {
            Scale::Gas => self.gas_speed(),
            Scale::Residual => self.domain_lengths()?,
            Scale::Cells | Scale::Domain => {
                self.cells();
                Vec::new()
            }
        };
        self.time_step(purpose)?;
        Ok(derived)
    }

    fn axes(&self) -> impl Iterator<Item = (usize, &Coordinate)> + Clone {
        self.data.coordinates().iter().enumerate().filter_map(|(axis, found)| Some((axis, found.as_ref()?)))
    }

    fn is_given(&self, name: &str) -> bool {
        self.data.parameters().iter().any(|(given, _)| given == name)
    }

    /// The size of the cells that are read along an axis.
    fn cell(&self, coordinate: &Coordinate) -> f64 {
        coordinate.spacing() * self.data.space_stride as f64
    }

    fn directions(&mut self) {
        let needs = self.needs;
        let shown = self.data.path().display();
        let mut found = Vec::new();
        for (axis, coordinate) in self.axes() {
            let stated = needs.description.axes.as_ref().map(|axes| axes[axis].starts_with('-'));
            let name = &coordinate.name;
            let model = &needs.name;
            if stated.or(needs.knows_x().then_some(false)).is_some_and(|fell| fell != coordinate.falls()) {
                let (does, should) = if coordinate.falls() { ("falls", "rise") } else { ("rises", "fall") };
                found.push(format!(
                    "`{name}` in {shown} {does}, so {model} sees a mirror image of the field; sort it to {should}"
                ));
            } else if !coordinate.is_even && needs.description.cell_size.is_some() {
                found.push(format!("`{name}` in {shown} is unevenly spaced, but the cells of {model} have one size"));
            }
        }
        self.findings.mismatches.extend(found);
    }

    /// A model without rules is held only to the axes that it wraps, since one that does not say so may still do it.
    fn sides(&mut self) {
        let needs = self.needs;
        let Some(stated) = &self.data.layout.boundaries else { return };
        let wraps = [Boundary::Periodic, Boundary::Periodic];
        let own = |axis: usize| match &needs.description.boundaries {
            Some(rules) => rules.get(axis),
            None => needs.periodic.get(axis).filter(|periodic| **periodic).map(|_| &wraps),
        };
        // A file calls a side of fixed values a wall or an opening.
        let agree = |(own, found): (&Boundary, &Boundary)| {
            own == found || matches!(own, Boundary::Values(_)) && *found != Boundary::Periodic
        };
        let shown = |rules: &[Boundary; 2]| serde_json::json!(rules).to_string().replace('"', "");
        let mismatch = stated.iter().zip(&self.data.layout.space).enumerate().find_map(|(axis, (found, name))| {
            let own = own(axis).filter(|own| !own.iter().zip(found).all(agree))?;
            Some(format!(
                "the sides of `{name}` in {} are {}, but those of {} are {}; a local model takes others with \
                 --boundaries",
                self.data.path().display(),
                shown(found),
                needs.name,
                shown(own)
            ))
        });
        self.findings.mismatches.extend(mismatch);
    }

    fn fixed_numbers(&mut self, stated: &Parameters) {
        let model = &self.needs.name;
        let shown = self.data.path().display();
        for (name, values) in stated {
            let own = self.needs.description.fixed[name];
            let differs = |value: &&f32| (f64::from(**value) - own).abs() > SLACK * own.abs();
            self.findings.mismatches.extend(values.iter().find(differs).map(|value| {
                format!("{name} is {value} in {shown}, but {model} was trained only at {}", rounded(own))
            }));
        }
    }

    /// A model that counts in cells needs their size. One that counts in waves across the domain needs its length.
    fn cells(&mut self) {
        let needs = self.needs;
        let shown = self.data.path().display();
        let model = &needs.name;
        let own_unit = needs.description.length_unit.as_deref();
        let (Some(sizes), Some(grid)) = (&needs.description.cell_size, &needs.grid) else {
            return self.unexpected_length();
        };
        let mismatch = self.axes().find_map(|(axis, coordinate)| {
            let unit = coordinate.unit.as_deref();
            let in_own_unit = unit.zip(own_unit).map_or(Some(1.0), |(from, to)| factor(from, to));
            let size = sizes[axis] / in_own_unit.unwrap_or(f64::NAN);
            let cells = if needs.scale == Scale::Domain { grid[axis] } else { self.data.grid()[axis] };
            // The training grid may have held both ends of the domain, as the file's may.
            let has_both_ends = needs.scale == Scale::Domain && same(coordinate.span(), size * (cells - 1) as f64);
            let has_cells = cells == self.data.grid()[axis] && same(self.cell(coordinate), size);
            if has_cells || has_both_ends || has_length(coordinate, size * cells as f64) {
                return None;
            }
            let name = &coordinate.name;
            Some(match needs.scale {
                Scale::Domain => format!(
                    "`{name}` in {shown} spans {}, but {model} was trained on a domain of {}",
                    quantity(coordinate.length(), unit),
                    quantity(sizes[axis] * cells as f64, own_unit)
                ),
                _ => format!(
                    "the cells of {shown} have the size {} along `{name}`, but {model} was trained on {}{}",
                    quantity(self.cell(coordinate), unit),
                    quantity(sizes[axis], own_unit),
                    stride_remedy("space", size / coordinate.spacing())
                ),
            })
        });
        self.findings.mismatches.extend(mismatch);
    }

    /// A solver, or a model that is still to be trained, takes the domain that it is told to.
    fn unexpected_length(&mut self) {
        let needs = self.needs;
        let shown = self.data.path().display();
        let warning = self.axes().find_map(|(axis, coordinate)| {
            let length = needs.length.or(needs.unit_cells.then_some(self.data.grid()[axis] as f64))?;
            let Coordinate { name, first, last, .. } = Some(coordinate).filter(|one| !has_length(one, length))?;
            let first = *first as f32;
            let last = *last as f32;
            let model = &needs.name;
            Some(format!(
                "`{name}` in {shown} runs from {first} to {last}, but the domain of {model} has the length {length}"
            ))
        });
        self.findings.warnings.extend(warning);
    }

    /// A residual tells the model of another domain. That is a square one, or one of the training's own cells.
    fn domain_lengths(&mut self) -> Result<Vec<(&'static str, f64)>> {
        let is_given = LENGTHS.iter().chain([&LENGTH]).any(|name| self.is_given(name));
        let (Some(own), Some(grid), false) = (self.needs.length, &self.needs.grid, is_given) else {
            return Ok(Vec::new());
        };
        for (_, Coordinate { name, first, last, other_ends, .. }) in self.axes() {
            if let Some([start, end]) = other_ends {
                fail!(
                    Input,
                    "{}: `{name}` runs from {} to {} in one sample and from {} to {} in another, but a batch has one \
                     domain; choose some that agree with --samples, or give --param {LENGTH}=VALUE",
                    self.data.path().display(),
                    rounded(*first),
                    rounded(*last),
                    rounded(*start),
                    rounded(*end)
                );
            }
        }
        let all_have = |length: &dyn Fn(usize) -> f64| self.axes().all(|(axis, found)| has_length(found, length(axis)));
        let in_own_cells = |axis: usize| own / grid[axis] as f64 * self.data.grid()[axis] as f64;
        let Some((_, first)) = self.axes().next() else { return Ok(Vec::new()) };
        let model = &self.needs.name;
        let shown = self.data.path().display();
        let lengths = if all_have(&in_own_cells) {
            Vec::from_iter((0..grid.len()).map(in_own_cells))
        } else if all_have(&|_| own) {
            vec![own; grid.len()]
        } else {
            let is_square = all_have(&|_| first.length());
            let length = |found: &Option<Coordinate>| found.as_ref().filter(|_| !is_square).unwrap_or(first).length();
            let lengths = Vec::from_iter(self.data.coordinates().iter().map(length));
            let found = Vec::from_iter(lengths.iter().map(|&length| length as f32));
            match is_square {
                true => self.findings.warnings.push(format!(
                    "the coordinates in {shown} give the domain the length {}, which was used",
                    found[0]
                )),
                false => self.findings.mismatches.push(format!(
                    "the domain of {shown} has the sides {found:?}, but {model} takes a square one, or cells of the \
                     size {}",
                    rounded(own / grid[0] as f64)
                )),
            }
            lengths
        };
        let names = if lengths.iter().all(|&length| length == lengths[0]) { &[LENGTH][..] } else { &LENGTHS };
        Ok(names.iter().copied().zip(lengths).filter(|&(_, length)| !same(length, own)).collect())
    }

    /// The Euler equations have no scale of their own, so only the ratio of the cell's size to the time step counts.
    fn gas_speed(&mut self) -> Vec<(&'static str, f64)> {
        let model = &self.needs.name;
        let shown = self.data.path().display();
        let cell = self.data.cell_size_or_one();
        let other = self.axes().map(|(_, found)| (&found.name, self.cell(found))).find(|&(_, size)| !same(size, cell));
        let mismatch = other.map(|(name, size)| {
            let [size, cell] = [size, cell].map(rounded);
            format!(
                "the cells of {shown} have the size {size} along `{name}` and {cell} along another axis, but \
                 those of {model} are square"
            )
        });
        self.findings.mismatches.extend(mismatch);
        let (Some(dt), Some(own), false) = (self.data.dt(), self.needs.dt, self.is_given(DX_OVER_DT)) else {
            return Vec::new();
        };
        Vec::from_iter(((cell / dt * own - 1.0).abs() >= SLACK).then_some((DX_OVER_DT, cell / dt)))
    }

    fn time_step(&mut self, purpose: Purpose) -> Result<()> {
        let needs = self.needs;
        let data = self.data;
        let Some(own) = needs.dt else { return Ok(()) };
        let reads_several = purpose == Purpose::Truth || data.history() > 1 || data.is_forced();
        match &data.step.uneven {
            Some(uneven) if reads_several => fail!(Input, "{uneven}"),
            uneven => self.findings.warnings.extend(uneven.clone()),
        }
        let Some(found) = data.dt().filter(|_| needs.scale != Scale::Gas && (reads_several || !data.is_one_frame))
        else {
            return Ok(());
        };
        let unit = data.step.unit();
        let own_unit = needs.description.time_unit.as_deref();
        let wanted = data.in_own_time_unit(own, own_unit).unwrap_or(f64::NAN);
        if (found / wanted - 1.0).abs() < SLACK {
            return Ok(());
        }
        let alone = if reads_several { "" } else { "; --frames 1 starts from the first alone" };
        self.findings.mismatches.push(format!(
            "the frames of {} are {} apart, but {} steps by {}{}{alone}",
            data.path().display(),
            quantity(found, unit),
            needs.name,
            quantity(own, own_unit),
            stride_remedy("time", wanted / found * data.time_stride as f64)
        ));
        Ok(())
    }
}

fn stride_remedy(axis: &str, stride: f64) -> String {
    match (stride / stride.round() - 1.0).abs() < SLACK {
        true => format!("; use --{axis}-stride {}", stride.round()),
        false => String::new(),
    }
}

fn same(length: f64, other: f64) -> bool {
    (length / other - 1.0).abs() <= LENGTH_SLACK
}

/// A grid may hold both ends of the domain or one, or the centres of cells, so either length will do.
fn has_length(axis: &Coordinate, length: f64) -> bool {
    same(axis.span(), length) || same(axis.length(), length)
}
