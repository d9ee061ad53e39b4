"""Assigners: which target each anchor or proposal is trained on."""
