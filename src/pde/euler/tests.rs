use std::f64::consts::TAU;

use super::family::GAMMA;
use super::{PLANE, SPACE, position};
use crate::domain::Difference;
use crate::pde::{Domain, Family, Problem, frame_after};

/// The density, the velocity along `axis` and the pressure are a function of the place along that axis, from 0 to 1.
fn planar(grid: &[usize], axis: usize, gas: impl Fn(f64) -> [f64; 3]) -> Problem {
    let value = |channel: usize, cell: usize| {
        let [density, velocity, pressure] = gas((position(cell, grid)[axis] as f64 + 0.5) / grid[axis] as f64);
        match channel {
            0 => density,
            _ if channel == 1 + axis => density * velocity,
            _ if channel == 1 + grid.len() => pressure / (GAMMA - 1.0) + 0.5 * density * velocity * velocity,
            _ => 0.0,
        }
    };
    let channel = |channel| (0..grid.iter().product()).map(move |cell| value(channel, cell) as f32);
    Problem { initial: (0..grid.len() + 2).flat_map(channel).collect(), parameter: GAMMA }
}

/// Each family with each of its axes, which has `cells` while the others have a few.
fn tubes(cells: usize) -> impl Iterator<Item = (&'static Family, usize, Vec<usize>)> {
    [&PLANE, &SPACE].into_iter().flat_map(move |family| {
        let axes = 0..family.grid.len();
        axes.clone()
            .map(move |axis| (family, axis, axes.clone().map(|k| if k == axis { cells } else { 4 + k }).collect()))
    })
}

fn mean_difference(found: &[f32], expected: &[f32]) -> f64 {
    found.iter().zip(expected).map(|(found, expected)| f64::from(found - expected).abs()).sum::<f64>()
        / found.len() as f64
}

/// Sod's exact solution at x / t, with the middle state of Toro (2009), table 4.3.
fn sod(speed: f64) -> [f64; 3] {
    let [pressure, velocity, behind_contact, behind_shock] = [0.30313, 0.92745, 0.42632, 0.26557];
    let sound = GAMMA.sqrt();
    let share = (5.0 - speed / sound) / 6.0;
    match speed {
        _ if speed < -sound => [1.0, 0.0, 1.0],
        _ if speed < 1.2 * velocity - sound => [share.powi(5), (sound + speed) / 1.2, share.powi(7)],
        _ if speed < velocity => [behind_contact, velocity, pressure],
        _ if speed < velocity * behind_shock / (behind_shock - 0.125) => [behind_shock, velocity, pressure],
        _ => [0.125, 0.0, 0.1],
    }
}

#[test]
fn sods_tube_converges_to_the_exact_solution_along_each_axis() {
    // The box is periodic, so it holds the tube and its mirror image.
    let mirrored = |time: f64| {
        move |x: f64| {
            let [density, velocity, pressure] = sod((x.min(1.0 - x) - 0.25) / time);
            [density, velocity * (0.5 - x).signum(), pressure]
        }
    };
    let errors = [200, 1600].map(|cells| {
        Vec::from_iter(tubes(cells).map(|(family, axis, grid)| {
            let found = frame_after(family, &planar(&grid, axis, mirrored(1e-12)), &grid, Some(1), 0.1 * cells as f64);
            mean_difference(&found, &planar(&grid, axis, mirrored(0.1)).initial)
        }))
    });
    for (coarse, fine) in errors[0].iter().zip(&errors[1]) {
        assert!((coarse / fine).log(8.0) > 0.8 && *fine < 1e-3, "{errors:?}");
    }
}

#[test]
fn a_smooth_wave_converges_at_second_order_along_each_axis() {
    let wave = |shift: f64| move |x: f64| [1.0 + 0.2 * (TAU * (x - shift)).sin(), 0.5, 1.0];
    let errors = [32, 128].map(|cells| {
        Vec::from_iter(tubes(cells).map(|(family, axis, grid)| {
            let found = frame_after(family, &planar(&grid, axis, wave(0.0)), &grid, Some(1), 0.5 * cells as f64);
            mean_difference(&found, &planar(&grid, axis, wave(0.25)).initial)
        }))
    });
    for (coarse, fine) in errors[0].iter().zip(&errors[1]) {
        assert!((coarse / fine).log(4.0) > 1.8, "{errors:?}");
    }
}

#[test]
fn blasts_keep_their_mass_momenta_and_energy_on_grids_that_no_block_divides() {
    for (family, grid) in [(&PLANE, &[45, 75][..]), (&SPACE, &[35, 18, 37])] {
        let problem = family.draw(3, 0, grid);
        let after = frame_after(family, &problem, grid, None, 6.0);
        assert!(Difference::between(&after, &problem.initial).relative_l2 > 0.01);
        let cells = grid.iter().product();
        for (before, after) in problem.initial.chunks(cells).zip(after.chunks(cells)) {
            let drift: f64 = before.iter().zip(after).map(|(before, after)| f64::from(after - before)).sum();
            assert!(drift.abs() / (cells as f64) < 1e-7, "{drift}");
        }
    }
}

#[test]
fn the_number_of_threads_changes_no_bit() {
    let grid = [70, 50];
    let [one, three] = [1, 3].map(|threads| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        pool.install(|| frame_after(&PLANE, &PLANE.draw(1, 0, &grid), &grid, None, 4.0))
    });
    assert_eq!(one, three);
}

#[test]
fn a_gas_that_flies_apart_keeps_a_positive_density() {
    let grid = [200, 4];
    let apart = planar(&grid, 0, |x| [1.0, if x < 0.5 { -2.0 } else { 2.0 }, 0.4]);
    let density = &frame_after(&PLANE, &apart, &grid, None, 20.0)[..800];
    assert!(density.iter().all(|&value| value > 0.0) && density[400] < 0.05);
}

#[test]
fn a_negative_pressure_is_refused_by_name() {
    let grid = vec![8, 8];
    let problem = planar(&grid, 0, |_| [1.0, 0.0, -1.0]);
    let refusal = PLANE.solve(&[problem], &Domain { grid, length: 8.0, refinement: None }, (1.0, 1), &|| ());
    assert!(refusal.unwrap_err().to_string().contains("the pressure is not positive"));
}
