"""The parts of a Universal Physics Transformer (Alkin et al., 2024), for clouds of `[sample, channel, point]`.

Points are embedded and pooled onto supernodes, a Perceiver reads those into a fixed set of latent tokens, transformer
blocks work on the tokens, and a decoder attends to them from each query point. The paper's supernodes are a random
choice of the points. Here they have learned places, so that a prediction does not depend on the points' order.

Inside a part, tensors are `[sample, token, channel]`.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from atca.nn.layers import Conv, Features, Increment, Rescale, Scaling
from atca.nn.ops import attention, cross_attention
from atca.nn.stack import Parts

# Pooling is one head of attention, and this is the widest that the engine has.
_MESSAGE_WIDTH = 64


class _Linear(Conv):
    """A linear layer with a convolution's weights, so that training optimises and rounds it as one."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 1, [False])

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.squeeze(2), self.bias)


class _FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.hidden = _Linear(width, hidden)
        self.output = _Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.output(F.gelu(self.hidden(self.norm(x))))


class _PositionEmbedding(nn.Module):
    """Sines of a point's channels, with learned frequencies and phases, and a linear layer of those."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.phases = _Linear(channels, width)
        self.mix = _Linear(width, width)
        nn.init.normal_(self.phases.weight, std=2 * channels**-0.5)
        nn.init.uniform_(self.phases.bias, -torch.pi, torch.pi)

    def forward(self, points: Tensor) -> Tensor:
        return self.mix(self.phases(points).sin())


def _spread_directions(count: int, dimensions: int) -> Tensor:
    """Unit vectors, each as far as it can be from those before it."""
    candidates = F.normalize(torch.randn(32 * count, dimensions), dim=1)
    chosen = candidates[:1]
    for _ in range(1, count):
        farthest = (candidates @ chosen.T).amax(1).argmin(0, keepdim=True)
        chosen = torch.cat([chosen, candidates[farthest]])
    return chosen


def _locality(places: Tensor, width: int, heads: int) -> Tensor:
    """Queries or keys for `[token, axis]` places, with which near tokens score highest. Each head has its own reach."""
    head_width = width // heads
    sharpness = torch.logspace(1, 3.5, heads, base=2)
    gains = (sharpness * head_width**0.5).sqrt()
    return (F.pad(places, [0, head_width - places.shape[1]]).unsqueeze(1) * gains.unsqueeze(1)).flatten(1)


class _SupernodePooling(nn.Module):
    """Gives each supernode the mean of the points' messages, weighted by a Gaussian of their distance from it.

    Up to a constant, -|x - p|² is 2 p·x - |x|², so this is attention whose keys are the coordinates and their squares.
    """

    def __init__(self, places: Tensor, radius: float) -> None:
        super().__init__()
        self.places = nn.Parameter(places.clone())
        self.radius = radius

    def forward(self, coordinates: Tensor, messages: Tensor) -> Tensor:
        padding = [0, _MESSAGE_WIDTH - 2 * self.places.shape[1]]
        queries = torch.cat([self.places, torch.full_like(self.places, -0.5)], 1)
        queries = F.pad(queries * _MESSAGE_WIDTH**0.5 / self.radius**2, padding)
        keys = F.pad(torch.cat([coordinates, coordinates * coordinates], 2), padding)
        return cross_attention(queries.T.expand(len(keys), -1, -1), torch.cat([keys, messages], 2).mT, 1).mT


class _Read(nn.Module):
    """Attends to a fixed set of tokens. Their keys and values have learned offsets, which start from their places."""

    def __init__(self, places: Tensor, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.spread = _Linear(width, 2 * width)
        self.offsets = nn.Parameter(F.pad(_locality(places, width, heads), [0, width]))
        self.join = _Linear(width, width)

    def forward(self, queries: Tensor, tokens: Tensor) -> Tensor:
        context = self.spread(self.norm(tokens)) + self.offsets
        return self.join(cross_attention(queries.mT, context.mT, self.heads).mT)


class _Encoder(nn.Module):
    """It reads the input's first `channels`, and the parameters."""

    def __init__(
        self,
        scaling: Scaling,
        channels: int,
        supernodes: Tensor,
        tokens: Tensor,
        radius: float,
        width: int,
        heads: int,
        hidden: int,
    ) -> None:
        super().__init__()
        self.dimensions = supernodes.shape[1]
        self.features = Features(scaling, ["a"])
        self.unread = range(channels, len(scaling.field))
        self.embedding = _PositionEmbedding(self.features.channels - len(self.unread), _MESSAGE_WIDTH)
        self.pooling = _SupernodePooling(supernodes, radius)
        self.lift = _Linear(_MESSAGE_WIDTH, width)
        self.supernode_positions = nn.Parameter(0.1 * torch.randn(len(supernodes), width))
        self.supernode_layer = _FeedForward(width, hidden)
        self.queries = nn.Parameter(_locality(tokens, width, heads))
        self.read = _Read(supernodes, width, heads)
        self.token_positions = nn.Parameter(0.3 * torch.randn(len(tokens), width))
        self.token_layer = _FeedForward(width, hidden)

    def forward(self, a: Tensor, params: Tensor | None = None) -> Tensor:
        points = self.features(a, a, None, params).mT
        if self.unread:
            codes = [points[..., self.unread.stop :]] if self.features.code else []
            points = torch.cat([points[..., : self.unread.start], *codes], 2)
        pooled = self.pooling(points[..., : self.dimensions], F.gelu(self.embedding(points)))
        supernodes = self.supernode_layer(self.lift(pooled) + self.supernode_positions)
        tokens = self.read(self.queries.expand(len(a), -1, -1), supernodes) + self.token_positions
        return self.token_layer(tokens).mT


class _Block(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.spread = _Linear(width, 3 * width)
        self.join = _Linear(width, width)
        self.layer = _FeedForward(width, hidden)

    def forward(self, latent: Tensor) -> Tensor:
        x = latent.mT
        x = x + self.join(attention(self.spread(self.norm(x)).mT, self.heads).mT)
        return self.layer(x).mT


class _Decoder(nn.Module):
    """Its query points are the input's last `channels`."""

    def __init__(self, scaling: Scaling, channels: int, tokens: Tensor, width: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.dimensions = tokens.shape[1]
        self.channels = channels
        self.rescale = Rescale([1 / size for size in scaling.field[-channels:]], scaling.centre[-channels:])
        self.embedding = _PositionEmbedding(channels, width)
        self.queries = _Linear(width, width)
        self.locality = _Linear(self.dimensions, width)
        self.locality.weight.data = _locality(torch.eye(self.dimensions), width, heads).T.unsqueeze(2).contiguous()
        self.read = _Read(tokens, width, heads)
        self.layer = _FeedForward(width, hidden)
        self.hidden = _Linear(width, width)
        self.output = _Linear(width, len(scaling.increment))
        self.increment = Increment(scaling)

    def forward(self, latent: Tensor, a: Tensor) -> Tensor:
        points = self.rescale(a[:, -self.channels :]).mT
        x = self.embedding(points)
        queries = self.queries(x) + self.locality(points[..., : self.dimensions])
        x = self.layer(x + self.read(queries, latent.mT))
        return self.increment(self.output(F.gelu(self.hidden(x))).mT, a)


def upt(
    scaling: Scaling,
    grid: Sequence[int],
    width: int,
    heads: int,
    hidden: int,
    blocks: int,
    supernodes: int,
    tokens: int,
    radius: float = 0.25,
    dimensions: int = 3,
    query_channels: int = 0,
) -> Parts:
    """The first `dimensions` channels are coordinates, which `scaling` should bring to about the unit ball.

    The decoder is queried at the cloud's own points, unless the last `query_channels` hold other ones.
    """
    channels = len(scaling.field) - query_channels
    if len(grid) != 1:
        raise ValueError(f"a cloud has one axis, its points, and not the grid {list(grid)}")
    if not 1 <= dimensions <= min(3, channels, query_channels or channels):
        raise ValueError(f"a cloud and its queries each begin with 1 to 3 coordinates; `dimensions` is {dimensions}")
    if heads < 1 or width not in range(8 * heads, 65 * heads, 8 * heads):
        raise ValueError(f"a `width` of {width} is not {heads} `heads` of a multiple of 8 channels, up to 64")
    if min(supernodes, tokens) < 2 or not radius > 0:
        raise ValueError("a UPT needs at least two `supernodes` and two `tokens`, and a positive `radius`")
    supernode_places = _spread_directions(supernodes, dimensions)
    token_places = _spread_directions(tokens, dimensions)
    encoder = _Encoder(scaling, channels, supernode_places, token_places, radius, width, heads, hidden)
    decoder = _Decoder(scaling, query_channels or channels, token_places, width, heads, hidden)
    return Parts(encoder, [_Block(width, heads, hidden) for _ in range(blocks)], decoder, width)
