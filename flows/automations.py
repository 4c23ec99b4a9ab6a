"""A pipeline's server-side automations: one runs it after other pipelines, and one sends its alerts."""

from collections.abc import Iterable
from typing import Any
from uuid import UUID

from prefect import get_client
from prefect.events.actions import CallWebhook, RunDeployment
from prefect.events.schemas.automations import AutomationCore
from prefect.exceptions import ObjectNotFound

from shardmill.errors import UsageError
from shardmill.flows.alerts import WITH_REJECTS
from shardmill.flows.reporting import PUBLISHED_EVENT, get_resource_id
from shardmill.storage.urls import normalize_url

ALERTED_STATES = ("Crashed", "Failed", "TimedOut", WITH_REJECTS)
_ALERT_TEMPLATE = (
    "{% set name = flow.name ~ '/' ~ deployment.name %}{% set state = event.resource['prefect.state-name'] %}"
    "{% set message = event.resource['prefect.state-message'] %}"
    "{% set text = name ~ ' is ' ~ state ~ '.' %}"
    "{% set plain_text = {'type': 'plain_text', 'text': (text ~ ' ' ~ (message or ''))[:3000]} %}"
    "{{ {'text': text, 'blocks': [{'type': 'section', 'text': plain_text}], 'deployment': name,"
    " 'state': state, 'message': message, 'run': flow_run.id | string} | tojson }}"
)
"""Chat services render `text` as markup, so it omits the state's message, which may quote data. Slack renders
`blocks` instead of `text`, and does not interpret `plain_text`, which is limited to 3,000 characters."""


def set_upstream_trigger(pipeline_name: str, deployment_id: UUID, upstream_urls: Iterable[str]) -> None:
    """Run a deployment whenever one of its upstream datasets publishes a version.

    Args:
        pipeline_name: The pipeline that the automation is named after.
        deployment_id: The deployment to run.
        upstream_urls: The datasets to follow. If there are none, the automation is deleted.
    """
    resource_ids = [get_resource_id(normalize_url(url)) for url in upstream_urls]
    trigger = {"expect": [PUBLISHED_EVENT], "match": {"prefect.resource.id": resource_ids}}
    action = RunDeployment(
        source="selected", deployment_id=deployment_id, parameters=None, job_variables=None
    )
    _replace_automation(f"shardmill/{pipeline_name}/after", trigger, action if resource_ids else None)


def set_alert(pipeline_name: str, deployment_ids: Iterable[UUID], block_name: str | None) -> None:
    """Call a webhook whenever a run enters one of `ALERTED_STATES`.

    Args:
        pipeline_name: The pipeline that the automation is named after.
        deployment_ids: The deployments whose runs are monitored.
        block_name: The Webhook block to call. If it is None, the automation is deleted.

    Raises:
        UsageError: The block does not exist.
    """
    resource_ids = [f"prefect.deployment.{deployment_id}" for deployment_id in deployment_ids]
    trigger = {
        "expect": [f"prefect.flow-run.{state}" for state in ALERTED_STATES],
        "match_related": {"prefect.resource.id": resource_ids, "prefect.resource.role": "deployment"},
        "for_each": ["prefect.resource.id"],
    }
    action = None
    if block_name:
        action = CallWebhook(block_document_id=_read_webhook_id(block_name), payload=_ALERT_TEMPLATE)
    _replace_automation(f"shardmill/{pipeline_name}/alert", trigger, action)


def _read_webhook_id(block_name: str) -> UUID:
    with get_client(sync_client=True) as client:
        try:
            return client.read_block_document_by_name(block_name, "webhook", include_secrets=False).id
        except ObjectNotFound:
            raise UsageError(
                f'Prefect has no Webhook block "{block_name}". Create it under Blocks in the UI, '
                f'or with: Webhook(url=...).save("{block_name}")'
            ) from None


def _replace_automation(
    name: str, trigger: dict[str, Any], action: CallWebhook | RunDeployment | None
) -> None:
    """Leave exactly one automation called `name`, or none if `action` is None."""
    with get_client(sync_client=True) as client:
        existing_automations = client.read_automations_by_name(name)
        if action:
            automation = AutomationCore.model_validate(
                {"name": name, "trigger": {"type": "event", **trigger}, "actions": [action]}
            )
            if existing_automations:
                client.update_automation(existing_automations.pop().id, automation)
            else:
                client.create_automation(automation)
        for stale_automation in existing_automations:
            client.delete_automation(stale_automation.id)
