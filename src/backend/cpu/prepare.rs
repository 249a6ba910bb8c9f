//! Chooses each kernel's method when a program is loaded, and lays out its constants for that method.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::Hash;
use std::sync::Arc;

use super::conv::PackedWeights;
use super::folded::Folded;
use super::norm::Statistics;
use super::pages::Pages;
use super::patches::Covers;
use super::poisson::Basis;
use super::schedule::Candidates;
use super::taps::Taps;
use super::{Cpu, chain, conserve, panels, product, staged, winograd};
use crate::backend::gemm::{Gemm, WeightKey};
use crate::compile::chains;
use crate::compile::program::{Axis, Conv, FusedKernel, MainOp, Matrix, MatrixKey, Program, Tensor, Totals, Work};
use crate::domain::AXES;
use crate::error::Result;

/// What a kernel works out once, so that a run allocates nothing.
pub enum Prepared {
    Nothing,
    Chain(Box<chain::Plan>),
    Direct(Arc<PackedWeights>, Taps),
    Staged(Box<staged::Plan>),
    Winograd { weights: Arc<winograd::Weights>, tile_squares: usize },
    Norm(Statistics),
    Matrices(Vec<Arc<Pages>>),
    Folded(Arc<Folded>),
    Transform(Basis),
    Schedule(Candidates),
    Blend(Covers),
    Totals(Vec<Totals>),
}

/// What the kernels of all of a model's programs share.
#[derive(Default)]
pub struct Constants {
    weights: HashMap<WeightKey, Arc<PackedWeights>>,
    transformed: HashMap<WeightKey, Arc<winograd::Weights>>,
    matrices: HashMap<MatrixKey, Arc<Pages>>,
    /// A matrix that does not fold is listed too, so that it is searched only once.
    folded: HashMap<MatrixKey, Option<Arc<Folded>>>,
}

impl Constants {
    fn folded(&mut self, matrix: &Matrix) -> Result<Option<Arc<Folded>>> {
        Ok(match self.folded.entry(matrix.key()) {
            Entry::Occupied(entry) => entry.get().clone(),
            Entry::Vacant(entry) => entry.insert(Folded::of(matrix)?.map(Arc::new)).clone(),
        })
    }

    /// The matrices of spectral layers depend on the grid, so they would otherwise gather without end.
    pub fn forget_matrices(&mut self) {
        self.matrices.clear();
        self.folded.clear();
    }
}

impl Cpu {
    pub(super) fn prepare(&mut self, program: &Program, work: &Work) -> Result<Prepared> {
        Ok(match work {
            Work::Chain(chain) => self.prepare_chain(&chain.layers, &chain.writes)?,
            Work::Fused(fused) if chains::in_rows::suits_alone(fused, self.isa.lanes()) => {
                self.prepare_chain(std::slice::from_ref(fused), &Vec::from_iter(fused.stores()))?
            }
            Work::Fused(fused @ FusedKernel { main_op: MainOp::Conv(conv), .. }) => self.prepare_conv(fused, conv)?,
            Work::Fused(FusedKernel { main_op: MainOp::Norm(norm), .. }) => {
                Prepared::Norm(Statistics::new(program, norm))
            }
            Work::Fused(FusedKernel { main_op: MainOp::Axis(axis), .. }) => self.prepare_axis(axis)?,
            Work::Fused(FusedKernel { main_op: MainOp::Mix(mix), .. }) => {
                Prepared::Matrices(vec![once(&mut self.constants.matrices, mix.key(), || {
                    product::factors(mix, self.isa)
                })?])
            }
            Work::Transform(transform) => Prepared::Transform(Basis::new(self.isa, transform)),
            Work::Schedule(allocate) => Prepared::Schedule(Candidates::new(program, allocate.as_ref())),
            Work::Blend(blend) => Prepared::Blend(AXES.map(|axis| blend.windows.covers(axis))),
            Work::Conserve(conserve) => Prepared::Totals(conserve::totals(conserve)),
            _ => Prepared::Nothing,
        })
    }

    fn prepare_chain(&mut self, layers: &[FusedKernel], writes: &[Tensor]) -> Result<Prepared> {
        let threads = self.pool.threads()?.current_num_threads();
        let plan = chain::Plan::new(layers, writes, self.isa, threads)?;
        self.scratch.reserve(threads, plan.scratch_floats())?;
        Ok(Prepared::Chain(Box::new(plan)))
    }

    fn prepare_axis(&mut self, axis: &Axis) -> Result<Prepared> {
        if axis.bypass.is_none()
            && let Some(folded) = self.constants.folded(&axis.matrix)?
        {
            self.scratch.reserve(self.pool.threads()?.current_num_threads(), folded.scratch_floats())?;
            return Ok(Prepared::Folded(folded));
        }
        let mut matrices =
            vec![once(&mut self.constants.matrices, axis.matrix.key(), || product::matrix(&axis.matrix))?];
        if let Some((name, weight)) = &axis.bypass {
            let key = MatrixKey::Pointwise(name.clone());
            matrices.push(once(&mut self.constants.matrices, key, || product::pointwise(weight, self.isa))?);
        }
        Ok(Prepared::Matrices(matrices))
    }

    /// Chooses a convolution's method.
    fn prepare_conv(&mut self, fused: &FusedKernel, conv: &Conv) -> Result<Prepared> {
        let pool = self.pool.threads()?;
        let isa = self.isa;
        let gemm = Gemm::new(conv);
        if conv.planar.is_none() && product::suits(fused, conv) {
            let key = MatrixKey::Pointwise(conv.weight_name.clone());
            return Ok(Prepared::Matrices(vec![once(&mut self.constants.matrices, key, || {
                product::pointwise(&conv.weight, isa)
            })?]));
        }
        let may_transform = conv.planar.is_none() && !panels::skips_groups(conv.geometry, isa);
        if let Some(tile_squares) = winograd::tile_squares(fused, conv, isa).filter(|_| may_transform) {
            self.scratch.reserve(pool.current_num_threads(), winograd::scratch_floats(conv, isa))?;
            let transform = || pool.install(|| winograd::Weights::new(conv, isa));
            return Ok(Prepared::Winograd {
                weights: once(&mut self.constants.transformed, gemm.weight_key(), transform)?,
                tile_squares,
            });
        }
        if let Some(cut) = staged::Cut::of(fused, conv, isa) {
            self.scratch.reserve(pool.current_num_threads(), cut.scratch_floats(conv))?;
            return Ok(Prepared::Staged(Box::new(staged::Plan::new(cut, conv)?)));
        }
        let pack = || pool.install(|| PackedWeights::new(&gemm, conv, isa));
        Ok(Prepared::Direct(once(&mut self.constants.weights, gemm.weight_key(), pack)?, Taps::new(conv, isa.lanes())))
    }
}

/// Makes prepared weights unless another kernel already has.
fn once<K: Eq + Hash, T>(made: &mut HashMap<K, Arc<T>>, key: K, make: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
    Ok(match made.entry(key) {
        Entry::Occupied(entry) => entry.get().clone(),
        Entry::Vacant(entry) => entry.insert(Arc::new(make()?)).clone(),
    })
}
