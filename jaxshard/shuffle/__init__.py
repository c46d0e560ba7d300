"""Schedules: the rules from positions to records. This package needs NumPy alone."""

from jaxshard.shuffle._schedules import Block, Buffer, Global, Schedule, Sequential, Sliding, Stratified

__all__ = ["Block", "Buffer", "Global", "Schedule", "Sequential", "Sliding", "Stratified"]
