"""Fitted models with a card that describes their inputs. This package needs no store."""
