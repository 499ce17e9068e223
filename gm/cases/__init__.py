"""Cases: declaring, finding and building them, with portable weights and inputs."""
