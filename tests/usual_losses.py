"""Losses as people write them, each with the quickest route that is exact for it.

Each takes outputs `o` of shape [B, 4, 4, 6] and a batch `b`, in which some samples have no valid pixel.
"""

import math

import torch
from torch import nn
from torch.distributions import Normal
from torch.nn import functional as F

SIZE = 10
_noise = torch.Generator().manual_seed(0)
_SHARE = torch.tensor([0.9, 0.1, 0, 0, 0, 0, 0.3, 1, 0.2, 0])[:, None, None]
_VALID = torch.rand(SIZE, 4, 6, generator=_noise) < _SHARE
WHOLE = {
    "x": torch.randn(SIZE, 3, 4, 6, generator=_noise),
    "depth": torch.rand(SIZE, 4, 6, generator=_noise) + 0.5,
    "flow": torch.randn(SIZE, 2, 4, 6, generator=_noise),
    "valid": _VALID,
    "label": torch.randint(4, (SIZE, 4, 6), generator=_noise).masked_fill(~_VALID, 255),
    "class": torch.randint(4, (SIZE,), generator=_noise),
    "weight": torch.rand(SIZE, generator=_noise),
    "cloud": torch.randn(SIZE, 5, 3, generator=_noise),
}
BOXES = [torch.rand(count, 4, generator=_noise) for count in (2, 0, 3, 1, 1, 0, 5, 2, 1, 4)]
CLASS_WEIGHTS = torch.tensor([0.1, 1.0, 3.0, 10.0])
KERNEL = torch.randn(2, 4, 3, 3, generator=_noise)


def samples():
    return [{key: value[index] for key, value in WHOLE.items()} | {"boxes": BOXES[index]} for index in range(SIZE)]


def collate(some, with_boxes=True):
    stacked = {key: torch.stack([sample[key] for sample in some]) for key in WHOLE}
    return stacked | ({"boxes": [sample["boxes"] for sample in some]} if with_boxes else {})


def error(o, b):
    return (o[:, 0] - b["depth"]).abs()


def pooled(o):
    return o.mean((2, 3))


def points(o):
    return o[:, :3].flatten(2).transpose(1, 2)


def cross_entropy(o, b, **options):
    return F.cross_entropy(o, b["label"], ignore_index=255, **options)


def one_hot(b):
    return F.one_hot(b["label"] % 4, 4).permute(0, 3, 1, 2) * b["valid"].unsqueeze(1)


def batch_dice(o, b):
    p, truth = o[:, 0].sigmoid().reshape(-1), b["valid"].float().view(-1)
    return 1 - (2 * (p * truth).sum() + 1) / (p.sum() + truth.sum() + 1)


def dice_by_class(o, b):
    p, truth = (each.transpose(0, 1).reshape(4, -1) for each in (o.softmax(1), one_hot(b)))
    return 1 - ((2 * (p * truth).sum(-1) + 1) / ((p + truth).sum(-1) + 1)).mean()


def dice_by_sample(o, b):
    p, truth = o.softmax(1).view(o.size(0), -1), one_hot(b).reshape(o.shape[0], -1)
    return (1 - (2 * (p * truth).sum(1) + 1) / (p.sum(1) + truth.sum(1) + 1)).mean()


def generalized_dice(o, b):
    p, truth = o.softmax(1), one_hot(b).float()
    weights = 1 / (torch.einsum("bchw->bc", truth).sum(0) + 1) ** 2
    return 1 - 2 * (weights * (p * truth).sum((0, 2, 3))).sum() / (weights * (p + truth).sum((0, 2, 3))).sum()


def dice_in_a_loop(o, b):
    total = torch.zeros(())
    for number in range(4):
        p, truth = o.softmax(1)[:, number], one_hot(b)[:, number]
        total += 1 - (2 * (p * truth).sum() + 1) / (p.sum() + truth.sum() + 1)
    return total / 4


def focal(o, b):
    each = cross_entropy(o, b, reduction="none")
    return ((1 - (-each).exp()) ** 2 * each).sum() / b["valid"].float().sum().clamp(min=1)


def hard_examples(o, b):
    each = cross_entropy(o, b, reduction="none").view(-1)
    return each.topk(each.numel() // 4).values.mean()


def lovasz(o, b):
    truth = b["valid"].flatten().float()
    errors, order = (1 - o[:, 0].flatten() * (2 * truth - 1)).sort(descending=True)
    jaccard = 1 - (truth.sum() - truth[order].cumsum(0)) / (truth.sum() + (1 - truth[order]).cumsum(0))
    return torch.dot(F.relu(errors), torch.cat([jaccard[:1], jaccard.diff()]))


def balanced_edges(o, b):
    share = b["valid"].float().mean()
    return F.binary_cross_entropy_with_logits(o[:, 0], b["valid"].float(), pos_weight=(1 - share) / share)


def silog(o, b):
    d = (o[:, 0] - b["depth"].log())[b["valid"]]
    return 10 * torch.sqrt((d**2).mean() - 0.85 * d.mean() ** 2)


def berhu(o, b):
    e = error(o, b)[b["valid"]]
    limit = 0.2 * e.max().detach() if len(e) else 1.0
    return torch.where(e < limit, e, (e**2 + limit**2) / (2 * limit)).mean()


def smoothness(o, b):
    depth = o[:, :1].exp() / o[:, :1].exp().mean(2, True).mean(3, True)
    edges = (b["x"][..., 1:] - b["x"][..., :-1]).abs().mean(1, keepdim=True)
    return ((depth[..., 1:] - depth[..., :-1]).abs() * torch.exp(-edges)).mean() + depth.diff(dim=2).abs().mean()


def ssim(o, b):
    x, y = F.pad(o[:, :3], (1, 1, 1, 1), mode="reflect"), F.pad(b["x"], (1, 1, 1, 1), mode="reflect")
    mx, my = F.avg_pool2d(x, 3, 1), F.avg_pool2d(y, 3, 1)
    return torch.clamp(1 - (2 * mx * my + 0.1) / (mx**2 + my**2 + 0.1), 0, 2).mean()


def raft(o, b):
    valid, loss = b["valid"] & (b["flow"].norm(dim=1) < 400), 0.0
    for number in range(2):
        loss += 0.8**number * (valid[:, None] * (o[:, 2 * number : 2 * number + 2] - b["flow"]).abs()).mean()
    epe = torch.sum((o[:, :2] - b["flow"]) ** 2, dim=1).sqrt().view(-1)[valid.view(-1)]
    return {"loss": loss, "epe": epe.mean().item(), "1px": (epe < 1).float().mean().item()}


def warped(o, b):
    grid = o[:, :2].permute(0, 2, 3, 1).tanh()
    difference = (F.grid_sample(b["x"], grid, align_corners=False) - b["x"]).square().add(1e-3).sqrt()
    return (difference * b["valid"][:, None]).sum() / (3 * b["valid"].sum() + 0.5)


def chamfer(o, b):
    distances = (points(o)[:, :, None] - b["cloud"][:, None]).square().sum(-1)
    return distances.min(1)[0].mean() + distances.min(dim=2).values.mean()


def orthogonal(o, b):
    matrix = o[:, :, :, 0]
    return (torch.bmm(matrix, matrix.transpose(2, 1)) - torch.eye(4)[None]).norm(dim=(1, 2)).mean()


def positives(o, b):
    flat = o.permute(0, 2, 3, 1).reshape(-1, 4)
    chosen = torch.where(b["valid"].flatten())[0]
    return F.smooth_l1_loss(flat[chosen], flat.new_ones(4).expand_as(flat[chosen]), reduction="sum") / chosen.numel()


def scattered_targets(o, b):
    truth = torch.zeros_like(o[:, 0])
    truth[b["valid"]] = b["depth"][b["valid"]]
    return F.mse_loss(o[:, 0], truth)


def boxes_of_each_image(o, b):
    each = [
        (guess - boxes).abs().sum() / max(1, len(boxes)) for guess, boxes in zip(pooled(o), b["boxes"], strict=True)
    ]
    return torch.stack(each).mean()


def all_boxes(o, b):
    errors = [(guess - boxes).abs().sum(1) for guess, boxes in zip(pooled(o), b["boxes"], strict=True)]
    return torch.cat(errors).mean()


def boxes_counted_in_python(o, b):
    total = sum((pooled(o)[number] - boxes).abs().sum() for number, boxes in enumerate(b["boxes"]))
    return total / max(1, sum(len(boxes) for boxes in b["boxes"]))


def only_images_with_labels(o, b):
    each = [e[v].mean() for e, v in zip(error(o, b), b["valid"], strict=True) if v.any()]
    return sum(each) / len(each) if each else o.sum() * 0


def info_nce(o, b):
    a, c = F.normalize(o[:, 0].flatten(1), dim=1), F.normalize(o[:, 1].flatten(1), dim=1)
    return F.cross_entropy(torch.einsum("nc,mc->nm", a, c) / 0.5, torch.arange(a.shape[0]))


def vicreg(o, b):
    z = pooled(o) - pooled(o).mean(0)
    return F.relu(1 - (z.square().mean(0) + 1e-2).sqrt()).mean() + (z.T @ z / len(z)).triu(1).square().sum()


def psnr(o, b):
    mse = F.mse_loss(o[:, :3], b["x"])
    correct = (o.argmax(1) == b["label"]).sum() / b["valid"].sum()
    return {"loss": mse, "psnr": -10 * torch.log10(mse), "accuracy": correct}


def kl(o, b):
    batch, _, height, width = o.shape
    return 0.5 * torch.sum(o[:, :2] ** 2 + o[:, 2:].exp() - o[:, 2:] - 1) / (batch * height * width)


def real_and_fake(o, b):
    scores = F.conv2d(torch.cat([o, b["x"][:, [0, 1, 2, 0]]]), KERNEL, padding=1)
    fake, real = scores.chunk(2)
    return F.l1_loss(fake, real.detach()) + F.softplus(-fake).mean()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2

    @staticmethod
    def backward(context, gradient):
        return -gradient


def in_place(o, b):
    loss = error(o, b)[b["valid"]].mean()
    loss *= 2
    loss += o.square().mean()
    return loss


def weights_from_the_batch(o, b):
    return cross_entropy(o, b, weight=1 / (torch.bincount(b["label"][b["valid"]], minlength=4) + 1))


SHARES, ONE_COUNT, SUMS, JOINED = "by its share", "whole batch's count", "pools its sums", "joined outputs"

LOSSES = {
    # Segmentation
    "ignore_index": (ONE_COUNT, cross_entropy),
    "class weights": (ONE_COUNT, lambda o, b: nn.CrossEntropyLoss(CLASS_WEIGHTS, ignore_index=255)(o, b["label"])),
    "label smoothing": (ONE_COUNT, lambda o, b: cross_entropy(o, b, weight=CLASS_WEIGHTS, label_smoothing=0.1)),
    "nll_loss": (ONE_COUNT, lambda o, b: F.nll_loss(o.log_softmax(1), b["label"], ignore_index=255)),
    "soft labels": (SHARES, lambda o, b: F.cross_entropy(o, one_hot(b).float())),
    "focal": (ONE_COUNT, focal),
    "cross-entropy and batch Dice": (SUMS, lambda o, b: cross_entropy(o, b) + batch_dice(o, b)),
    "Dice by class": (SUMS, dice_by_class),
    "Dice by sample": (SHARES, dice_by_sample),
    "generalized Dice": (SUMS, generalized_dice),
    "Dice in a loop": (SUMS, dice_in_a_loop),
    "hard examples": (JOINED, hard_examples),
    "Lovász": (JOINED, lovasz),
    "balanced edges": (JOINED, balanced_edges),
    # Classification
    "two heads": (SHARES, lambda o, b: F.cross_entropy(pooled(o), b["class"]) + 0.1 * error(o, b).mean()),
    "picked by hand": (SHARES, lambda o, b: -pooled(o).log_softmax(-1)[torch.arange(len(o)), b["class"]].mean()),
    "gathered": (SHARES, lambda o, b: -pooled(o).log_softmax(1).gather(1, b["class"][:, None]).squeeze(1).mean()),
    "looked-up weights": (SHARES, lambda o, b: (CLASS_WEIGHTS[b["class"]] * pooled(o)[:, 0].square()).mean()),
    "sample weights": (ONE_COUNT, lambda o, b: (b["weight"] * error(o, b).mean((1, 2))).sum() / b["weight"].sum()),
    "distillation": (SHARES, lambda o, b: F.kl_div(o.log_softmax(1), one_hot(b) / 2, reduction="batchmean")),
    # Depth and flow
    "mean of a selection": (ONE_COUNT, lambda o, b: error(o, b)[b["valid"]].mean()),
    "masked_select": (ONE_COUNT, lambda o, b: error(o, b).masked_select(b["valid"]).mean()),
    "l1_loss of a selection": (ONE_COUNT, lambda o, b: F.l1_loss(o[:, 0][b["valid"]], b["depth"][b["valid"]])),
    "guarded by any()": (JOINED, lambda o, b: error(o, b)[b["valid"]].mean() if b["valid"].any() else o.sum() * 0),
    "a count as a number": (JOINED, lambda o, b: (error(o, b) * b["valid"]).sum() / max(b["valid"].sum().item(), 1)),
    "inside and outside": (SUMS, lambda o, b: error(o, b)[b["valid"]].mean() + o[:, 1][~b["valid"]].square().mean()),
    "scale-invariant log": (SUMS, silog),
    "root mean square": (SUMS, lambda o, b: F.mse_loss(o[:, 0], b["depth"]).sqrt()),
    "relative norm": (JOINED, lambda o, b: (o[:, 0] - b["depth"]).norm() / b["depth"].norm()),
    "BerHu": (JOINED, berhu),
    "smoothness": (SHARES, smoothness),
    "SSIM": (SHARES, ssim),
    "RAFT": (SHARES, raft),
    "warping": (ONE_COUNT, warped),
    "logged terms": (SHARES, psnr),
    "a logged maximum": (JOINED, lambda o, b: {"loss": error(o, b).mean(), "worst": error(o, b).max()}),
    # Point clouds
    "Chamfer": (SHARES, chamfer),
    "cdist": (SHARES, lambda o, b: torch.cdist(points(o), b["cloud"]).amin(2).mean()),
    "orthogonality": (SHARES, orthogonal),
    "normals": (ONE_COUNT, lambda o, b: (1 - F.cosine_similarity(o[:, :3], b["x"]))[b["valid"]].mean()),
    # Detection
    "positives": (ONE_COUNT, positives),
    "scattered targets": (SHARES, scattered_targets),
    "times the batch size": (SUMS, lambda o, b: 0.1 * error(o, b).mean() * o.shape[0]),
    "a mean over len()": (JOINED, lambda o, b: error(o, b).mean() / len(o)),
    "samples times len()": (JOINED, lambda o, b: 0.1 * (error(o, b) * len(o)).mean()),
    "samples over float(len())": (JOINED, lambda o, b: (error(o, b) / float(len(o))).mean()),
    "a sum over range(len())": (JOINED, lambda o, b: 0.1 * sum(error(o, b)[n].mean() for n in range(len(o)))),
    "a mean over range(len())": (SHARES, lambda o, b: sum(error(o, b)[n].mean() for n in range(len(o))) / len(o)),
    "times len()": (JOINED, lambda o, b: 0.1 * error(o, b).mean() * len(o)),
    "boxes of each image": (SHARES, boxes_of_each_image),
    "all boxes": (ONE_COUNT, all_boxes),
    "boxes counted in Python": (JOINED, boxes_counted_in_python),
    "only images with labels": (JOINED, only_images_with_labels),
    # Contrastive and generative
    "InfoNCE": (JOINED, info_nce),
    "pairs by broadcasting": (JOINED, lambda o, b: (pooled(o)[:, None] - pooled(o)[None]).square().mean()),
    "rolled negatives": (JOINED, lambda o, b: (pooled(o) * pooled(o).roll(1, 0)).mean()),
    "VICReg": (JOINED, vicreg),
    "entropy of the mean": (SUMS, lambda o, b: (p := pooled(o).softmax(1).mean(0)).mul(p.log()).sum()),
    "BYOL": (SHARES, lambda o, b: 2 - 2 * (F.normalize(o[:, :2], dim=1) * F.normalize(b["flow"], dim=1)).sum(1).mean()),
    "KL": (SHARES, kl),
    "real and fake": (SHARES, real_and_fake),
    "a gradient of its own": (ONE_COUNT, lambda o, b: Reversed.apply(o)[:, 0][b["valid"]].square().mean()),
    "a mean's gradient of its own": (JOINED, lambda o, b: Reversed.apply(error(o, b).mean()).square()),
    "added in place": (SUMS, in_place),
    "weights from the batch": (JOINED, weights_from_the_batch),
    "over its own value": (SUMS, lambda o, b: (loss := error(o, b).mean()) / loss.item()),
    "logged through math": (JOINED, lambda o, b: {"loss": (e := error(o, b).mean()), "dB": math.log10(e.item())}),
    "similarities by linear": (JOINED, lambda o, b: F.linear(pooled(o), pooled(o)).square().mean()),
    "weights by position": (JOINED, lambda o, b: (torch.arange(len(o)) * pooled(o)[:, 0]).mean()),
    "a float over the size": (JOINED, lambda o, b: o.square().sum() * (0.02 / o.shape[0])),
    # Validation reads values. Its default is global, and torch.compile turns it off.
    "a likelihood": (SHARES, lambda o, b: -Normal(o[:, 0], 1, validate_args=False).log_prob(b["depth"]).mean()),
    "a checked likelihood": (JOINED, lambda o, b: -Normal(o[:, 0], 1, validate_args=True).log_prob(b["depth"]).mean()),
    "a bare sum": (ONE_COUNT, lambda o, b: 0.01 * F.mse_loss(o[:, 0], b["depth"], reduction="sum")),
    "sum over len()": (SHARES, lambda o, b: 0.05 * o.square().sum() / len(o)),
    "sum over numel()": (SHARES, lambda o, b: o.square().sum() / o.numel()),
    "a loop over samples": (SHARES, lambda o, b: sum(each.square().mean().sqrt() for each in error(o, b)) / len(o)),
}
