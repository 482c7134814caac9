"""Plain twins that several tests share."""

import torch


def masked_softmax(query, key, value, lengths, shared, scale, window=2**31, softcap=0):
    allowed, seen, place = torch.zeros(len(query), len(query), dtype=torch.bool), [], 0
    for length, skipped in zip(lengths, shared, strict=True):
        del seen[skipped:]
        for _ in range(length - skipped):
            seen.append(place)
            allowed[place, seen[-window:]] = True
            place += 1
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for each in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * scale
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~allowed, -torch.inf).softmax(-1), value)
