"""A project in a real Dagster instance: what its buttons launch, and what its pages then read."""

import dagster as dg

from planforge.assets.definitions import code_location
from planforge.assets.display.events import latest_record
from planforge.resources.internals import latest_checks

TARGETS = ("desktop", "laptop")


def key(path):
    return dg.AssetKey(path.split("/"))


def rows(table):
    return [record.data for record in table.records]


class Viewer:
    def __init__(self, folder, instance):
        self.folder, self.instance = folder, instance
        self.load()

    def load(self):
        self.folder.save()
        self.definitions = code_location(self.folder.file)

    def tick(self, sensor="follow_up"):
        repository = self.definitions.get_repository_def()
        context = dg.build_sensor_context(self.instance, repository_def=repository)
        result = repository.get_sensor_def(sensor).evaluate_tick(context)
        return result.run_requests or result.skip_message

    def materialise(self, *paths, target="desktop", **options):
        assets = list(map(key, paths))
        job = self.definitions.resolve_implicit_job_def_def_for_assets(assets)
        return job.execute_in_process(
            instance=self.instance,
            partition_key=target,
            asset_selection=assets,
            raise_on_error=False,
            **options,
        )

    def execute(self, path, *checks):
        """With no partition, as "Execute all" does."""
        job = self.definitions.resolve_implicit_job_def_def_for_assets([key(path)])
        selected = {dg.AssetCheckKey(key(path), name) for name in checks}
        subset = job.get_subset(asset_selection=set(), asset_check_selection=selected)
        return subset.execute_in_process(instance=self.instance, raise_on_error=False)

    def check(self, path, name, target=None):
        """With no target, the result on the asset's Overview."""
        wanted = dg.AssetCheckKey(key(path), name)
        record = latest_checks(self.instance, [wanted], target)[wanted]
        assert record.status.name != "PLANNED", "the page says that its execution failed"
        return record.evaluation

    def page(self, path, target=None):
        metadata = latest_record(self.instance, key(path), target).asset_materialization.metadata
        return {name: value.value for name, value in metadata.items()}

    def observed(self, path, target):
        wanted = dg.AssetRecordsFilter(key(path), asset_partitions=[target])
        (record,) = self.instance.fetch_observations(wanted, limit=1).records
        return {name: value.value for name, value in record.asset_observation.metadata.items()}

    def events(self):
        return self.instance.event_log_storage.get_maximum_record_id()
