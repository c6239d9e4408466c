"""All that touches the network: Hugging Face's hub, and plain downloads."""
