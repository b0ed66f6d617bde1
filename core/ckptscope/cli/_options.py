"""The options that several commands have."""

import click

# A path to the shell's completion, but unchecked, since it may be a URL and our own errors say more.
GPU_MEMORY_HELP = "Each GPU's size, as 24GiB,16GiB, or one for all. By default, what is free here."
LOCATION = click.Path(readable=False)

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
force_option = click.option("--force", is_flag=True, help="Replace DST if it exists.")
alone_option = click.option("--alone", is_flag=True, help="Open a shard without the rest of its set.")
python_option = click.option("--python", type=LOCATION, help="The interpreter, with torch, that workers run in.")
model_option = click.option(
    "--model",
    metavar="SPEC",
    help="Your model: file.py:Name, package.module:Name(args), or auto for that of the folder's config.json.",
)
config_trust_option = click.option("--trust", is_flag=True, help="Let --model auto run the code that the config names.")
select_option = click.option("--select", metavar="KEY", help="The subtree that holds the weights.")
