//! Folds pads into the convolutions that read them.
//!
//! A convolution's lookup can supply any kind of padding. That saves a pass, and leaves every value of the graph on a
//! grid that the patches divide.

use super::graph::{Conv, FoldedPad, Graph, Node, Op, PadMode};

/// The same nodes, in which a convolution reads past any pads that it can take over.
pub fn folded(graph: &[Node]) -> Graph {
    let mut folded = graph.to_vec();
    for Node { op, inputs, .. } in &mut folded {
        let Op::Conv(conv) = op else { continue };
        while let Op::Pad { before, after, mode } = &graph[inputs[0]].op
            && take_over(conv, before, after, *mode)
        {
            inputs[0] = graph[inputs[0]].inputs[0];
        }
    }
    folded
}

/// Returns whether it could. A pad must only add cells, and only on axes that the convolution does not pad yet.
fn take_over(conv: &mut Conv, before: &[isize], after: &[isize], mode: PadMode) -> bool {
    let mut pads = conv.pads();
    for ((pad, &before), &after) in pads.iter_mut().zip(before).zip(after) {
        match (usize::try_from(before), usize::try_from(after)) {
            (Ok(0), Ok(0)) => {}
            (Ok(before), Ok(after)) if pad.before + pad.after == 0 && !conv.transposed => {
                *pad = FoldedPad { before, after, mode };
            }
            _ => return false,
        }
    }
    conv.folded_pads = Some(pads);
    true
}
