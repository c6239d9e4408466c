"""The token store on disk: shards of ids, their split, and the manifest that describes them."""
