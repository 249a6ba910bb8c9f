//! The model file, its validation, and the analysis of its graphs.

use super::coupling::{AtRest, Coupling, LATENT};
use super::graph::{Binary, Graph, Node, Op, Source, Unary, pruned, push};
use super::*;

fn burgers() -> (Manifest, Weights) {
    let model = Model::open("burgers").unwrap();
    ((*model.manifest).clone(), (*model.weights).clone())
}

fn refinement(manifest: &mut Manifest) -> &mut Refinement {
    manifest.refinement.as_mut().unwrap()
}

fn step(manifest: &mut Manifest) -> &mut Graph {
    let Refiner::Latent { step, .. } = &mut refinement(manifest).stages[0].refiner else { unreachable!() };
    step
}

fn first_convolution(graph: &mut Graph) -> &mut graph::Conv {
    graph.iter_mut().find_map(|node| if let Op::Conv(conv) = &mut node.op { Some(conv) } else { None }).unwrap()
}

#[test]
fn a_file_gives_back_what_was_written() {
    let (manifest, weights) = burgers();
    let (read, read_weights) = file::read(&file::write(&manifest, &weights).unwrap()).unwrap();
    assert_eq!(serde_json::to_value(read).unwrap(), serde_json::to_value(manifest).unwrap());
    assert_eq!(read_weights, weights);
}

#[test]
fn a_damaged_short_or_newer_file_is_named_as_such() {
    let (manifest, weights) = burgers();
    let whole = file::write(&manifest, &weights).unwrap();
    let mut damaged = whole.clone();
    damaged[whole.len() - 2] ^= 1;
    let newer = file::write(&Manifest { format: manifest::FORMAT + 1, ..manifest }, &weights).unwrap();
    for (bytes, cause) in
        [(&damaged[..], "checksum"), (&whole[..whole.len() - 1], "truncated"), (&newer, "upgrade atca")]
    {
        let message = file::read(bytes).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn every_shipped_manifest_has_its_own_name() {
    for shipped in SHIPPED {
        assert_eq!(shipped.manifest().unwrap().name, shipped.name);
    }
}

#[test]
fn validation_names_each_planted_fault() {
    type Fault = (fn(&mut Manifest), &'static str);
    let faults: [Fault; 11] = [
        (|manifest| manifest.grid.clear(), "one to three axes"),
        (|manifest| manifest.periodic = vec![false], "burgers needs `periodic`"),
        (|manifest| manifest.dt = None, "needs `dt` to be given"),
        (|manifest| manifest.parameters[0].default = 5.0, "outside its range"),
        (|manifest| manifest.base[1].inputs = vec![7], "does not come before it"),
        (|manifest| first_convolution(&mut manifest.base).weight = "lost".into(), "no tensor `lost`"),
        (|manifest| first_convolution(&mut manifest.base).stride = vec![0], "`stride` is [0]"),
        (|manifest| manifest.base.last_mut().unwrap().op = Op::Mask, "may not hold `mask`"),
        (|manifest| refinement(manifest).stages[0].halo = Some(9), "wider than the patch"),
        (|manifest| refinement(manifest).patch = vec![16], "must give each patch a value"),
        (|manifest| step(manifest).last_mut().unwrap().op = Op::Binary(Binary::Mul), "leave the latent"),
    ];
    for (plant, cause) in faults {
        let (mut manifest, weights) = burgers();
        plant(&mut manifest);
        let message = Model::new(manifest, weights).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_prediction_and_its_patches_follow_the_inputs_grid() {
    let model = Model::open("navier-stokes").unwrap();
    assert_eq!(model.prediction_shape(&[3, 128, 32]).unwrap(), [3, 1, 128, 32]);
    let patch = &model.refinement().unwrap().patch;
    assert_eq!(model.patch_shape(&[3, 1, 4 * patch[0], patch[1] + 1]), [3, 4, 2]);
    assert!(matches!(model.prediction_shape(&[3, 63, 64]), Err(Error::Input(_))));
}

#[test]
fn a_resting_patch_shows_state_or_zero_to_every_convolution_of_a_step() {
    let (mut manifest, weights) = burgers();
    let coupling = Coupling::of(step(&mut manifest), &weights).unwrap();
    let shown = Vec::from_iter(coupling.bordered.iter().map(|&node| coupling.at_rest[node]));
    // Both blocks read the same function of the latent, and then their own masked hidden layer.
    let [AtRest::State(first), AtRest::Zero, AtRest::State(second), AtRest::Zero] = shown[..] else {
        panic!("{shown:?}")
    };
    assert!(first == second && first != LATENT);
}

#[test]
fn pruning_keeps_only_what_the_output_needs() {
    let mut graph = Graph::new();
    let unused = push(&mut graph, "residual", Op::Input(Source::R0), &[]);
    let input = push(&mut graph, "input", Op::Input(Source::A), &[]);
    push(&mut graph, "dead", Op::Binary(Binary::Add), &[unused, input]);
    push(&mut graph, "output", Op::Unary(Unary::Tanh), &[input]);
    let graph = pruned(&graph);
    let kept = Vec::from_iter(graph.iter().map(|Node { name, inputs, .. }| (name.as_str(), inputs.as_slice())));
    assert_eq!(kept, [("input", &[][..]), ("output", &[0])]);
}
