"""A ring buffer of patches on the training device."""

import threading

import torch


class RingBuffer:
    """Holds the latest `capacity` cubic patches of side `size`, as int16 HU and uint8 labels: 3 bytes per voxel."""

    def __init__(self, capacity: int, size: int, device: torch.device | str) -> None:
        self.hu = torch.empty((capacity, size, size, size), dtype=torch.int16, device=device)
        self.label = torch.empty_like(self.hu, dtype=torch.uint8)
        self.added_count = 0
        self._lock = threading.Lock()  # prevents `sample_patches` from pairing a new image with a stale label

    def __len__(self) -> int:
        return min(self.added_count, len(self.hu))

    def add_patch(self, hu: torch.Tensor, label: torch.Tensor) -> None:
        """Store one (S, S, S) patch, overwriting the oldest patch if the buffer is full."""
        index = self.added_count % len(self.hu)
        with self._lock:
            self.hu[index].copy_(hu, non_blocking=self.hu.is_cuda)
            self.label[index].copy_(label, non_blocking=self.hu.is_cuda)
            self.added_count += 1

    def sample_patches(self, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Draw `count` patches uniformly, with replacement. Returns HU and labels of shape (count, S, S, S)."""
        indices = torch.randint(len(self), (count,), device=self.hu.device)
        with self._lock:
            return self.hu[indices], self.label[indices]
