"""Activation steering: adding a direction while a language model generates."""
