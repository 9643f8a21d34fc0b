"""What to write in place of webdataset's names, for the errors of those who come from it."""

_OURS = {
    "WebDataset": "ss.shards(urls)",
    "WebLoader": "pipeline.loader()",
    "DataPipeline": "ss.shards(urls), with stages chained to it",
    "ShardWriter": "ss.write(samples, folder)",
    "TarWriter": "ss.write(samples, folder)",
    "RandomMix": "ss.mix(pipelines, weights=...)",
    "ResampledShards": "pipeline.shuffle(n).repeat()",
    "split_by_node": "pipeline.loader(), which splits among ranks by itself",
    "split_by_worker": "pipeline.loader(), whose workers need no split",
    "warn_and_continue": 'pipeline.loader(on_error="skip")',
    "ignore_and_continue": 'pipeline.loader(on_error="skip")',
    "batched": "pipeline.batch(n), with drop_last=True for partial=False",
    "listed": "pipeline.batch(n, collate=list)",
    "unbatched": "pipeline.shuffle(n).batch(m) alone, since batches are formed after the workers",
    "unlisted": "pipeline.flat_map(list)",
    "select": "pipeline.filter(fn)",
    "slice": "pipeline.take(n)",
    "with_epoch": "pipeline.loader(epoch_samples=n), which counts samples over all ranks",
    "with_length": "ss.shards(urls, counts=...), or pipeline.loader(epoch_samples=n)",
    "detshuffle": "pipeline.shuffle(n), with pipeline.loader(seed=...)",
    "map_dict": "pipeline.map(fn)",
    "map_tuple": "pipeline.map(fn)",
    "rename_keys": "pipeline.rename(new='old')",
    "extract_keys": "pipeline.to_tuple(*fields)",
    "xdecode": "pipeline.decode() and pipeline.decode_image()",
    "rsample": "pipeline.map(fn, rng=True), where fn returns None to drop a sample",
    "mcached": "pipeline.cache(folder)",
    "lmdb_cached": "pipeline.cache(folder)",
}


def no_attribute(owner: str, name: str) -> AttributeError:
    advice = f". That is webdataset's name; use {_OURS[name]}" if name in _OURS else ""
    return AttributeError(f"{owner} has no attribute {name!r}{advice}")
