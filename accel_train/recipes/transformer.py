"""The vision transformer layers of I-JEPA and DUSt3R, under the tensor names that both use."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_train.errors import InputError


def layer_norm(width: int) -> nn.LayerNorm:
    return nn.LayerNorm(width, eps=1e-6)


def grid_positions(rows: int, columns: int, device: torch.device | None = None) -> Tensor:
    """The (row, column) of each token in row-major order, as float32 [rows * columns, 2]."""
    return torch.cartesian_prod(torch.arange(rows, device=device), torch.arange(columns, device=device)).float()


class Rotary:
    """2-D rotary position embedding (Su et al., 2021) for tokens at `positions` [B, N, 2].

    The first half of a head's channels turns with the token's row, and the second half with its column.
    """

    def __init__(self, positions: Tensor, head_width: int, base: float = 100.0) -> None:
        quarter = head_width // 4
        frequencies = base ** -(torch.arange(quarter, device=positions.device) / quarter)
        angles = positions[:, None, :, :, None] * frequencies
        cos, sin = angles.cos(), angles.sin()
        self.cos = torch.cat([cos, cos], -1).flatten(-2)
        self.sin = torch.cat([-sin, sin], -1).flatten(-2)

    def __call__(self, heads: Tensor) -> Tensor:
        """Rotate queries or keys [B, heads, N, head_width], in float32."""
        partners = heads.unflatten(-1, (2, 2, -1)).flip(-2).flatten(-3)
        return (heads * self.cos + partners * self.sin).to(heads.dtype)


def _attend(q: Tensor, k: Tensor, v: Tensor, heads: int, turn_q: Rotary | None, turn_k: Rotary | None) -> Tensor:
    q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    if turn_q is not None and turn_k is not None:
        q, k = turn_q(q), turn_k(k)
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


class PatchEmbed(nn.Module):
    """Images [B, 3, H, W] to row-major tokens [B, N, width]."""

    def __init__(self, patch_size: int, width: int) -> None:
        super().__init__()
        self.patch_size = patch_size
        self.proj = nn.Conv2d(3, width, patch_size, stride=patch_size)

    def grid(self, images: Tensor) -> tuple[int, int]:
        """The rows and columns of patches."""
        if images.ndim != 4 or images.shape[1] != 3 or any(side % self.patch_size for side in images.shape[2:]):
            raise InputError(
                f"images must be [batch, 3, height, width] with sides that the patch size {self.patch_size} divides, "
                f"not {list(images.shape)}. Change the dataset's size."
            )
        return images.shape[2] // self.patch_size, images.shape[3] // self.patch_size

    def forward(self, images: Tensor) -> Tensor:
        return self.proj(images).flatten(2).transpose(1, 2)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        if heads < 1 or width % heads:
            raise InputError(f"a width of {width} cannot be split into {heads} heads. Choose a multiple of the heads.")
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor, rotary: Rotary | None = None) -> Tensor:
        q, k, v = self.qkv(x).chunk(3, -1)
        return self.proj(_attend(q, k, v, self.heads, rotary, rotary))


class CrossAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.projq, self.projk, self.projv, self.proj = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x: Tensor, y: Tensor, rotary_x: Rotary, rotary_y: Rotary) -> Tensor:
        return self.proj(_attend(self.projq(x), self.projk(y), self.projv(y), self.heads, rotary_x, rotary_y))


class Mlp(nn.Module):
    def __init__(self, width: int, hidden_width: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, hidden_width)
        self.fc2 = nn.Linear(hidden_width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(x)))


class Block(nn.Module):
    """A pre-norm transformer block on tokens [B, N, width]."""

    def __init__(self, width: int, heads: int, mlp_width: int | None = None) -> None:
        super().__init__()
        self.norm1 = layer_norm(width)
        self.attn = Attention(width, heads)
        self.norm2 = layer_norm(width)
        self.mlp = Mlp(width, mlp_width or 4 * width)

    def forward(self, x: Tensor, rotary: Rotary | None = None) -> Tensor:
        x = x + self.attn(self.norm1(x), rotary)
        return x + self.mlp(self.norm2(x))


class DecoderBlock(nn.Module):
    """A block in which the tokens `x` also attend to another image's tokens `y`."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm1 = layer_norm(width)
        self.attn = Attention(width, heads)
        self.cross_attn = CrossAttention(width, heads)
        self.norm2 = layer_norm(width)
        self.norm3 = layer_norm(width)
        self.mlp = Mlp(width, 4 * width)
        self.norm_y = layer_norm(width)

    def forward(self, x: Tensor, y: Tensor, rotary_x: Rotary, rotary_y: Rotary) -> Tensor:
        x = x + self.attn(self.norm1(x), rotary_x)
        x = x + self.cross_attn(self.norm2(x), self.norm_y(y), rotary_x, rotary_y)
        return x + self.mlp(self.norm3(x))
