"""The WebShop benchmark (Yao et al., 2022), which here needs no Java, server or HTML."""

from envs_jax.host.webshop.goals import Goal
from envs_jax.host.webshop.pages import Page
from envs_jax.host.webshop.shop import WebShop
from envs_jax.host.webshop.synthetic import write_catalogue

__all__ = ["Goal", "Page", "WebShop", "write_catalogue"]
