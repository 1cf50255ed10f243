"""Content checks of a sample's inputs."""
