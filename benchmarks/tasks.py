"""The natural tasks of the comparison: answers under a JSON schema, and answers that copy from their prompt.

They were written before speculation was tuned. Do not change one to suit a result.
"""

from __future__ import annotations

from typing import Any, NamedTuple

Schema = dict[str, Any]
_TEXT: Schema = {"type": "string"}
_WHOLE: Schema = {"type": "integer"}
_NUMBER: Schema = {"type": "number"}
_FLAG: Schema = {"type": "boolean"}


class JsonTask(NamedTuple):
    prompt: str
    schema: Schema


def _record(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _one_of(*values: str) -> Schema:
    return {"type": "string", "enum": list(values)}


def _list_of(items: Schema, most: int) -> Schema:
    return {"type": "array", "items": items, "minItems": 1, "maxItems": most}


JSON_TASKS = {
    "contact": JsonTask(
        "Extract the contact as JSON: Hi, I'm Jane Doe, a data engineer at Example Corp. Write to jane@example.com.",
        _record(first_name=_TEXT, last_name=_TEXT, job_title=_TEXT, company=_TEXT, email=_TEXT),
    ),
    "review": JsonTask(
        "Classify this review as JSON: The headphones sound great, but the battery died after two weeks.",
        _record(
            sentiment=_one_of("positive", "negative", "mixed", "neutral"),
            stars={"type": "integer", "minimum": 1, "maximum": 5},
            topics=_list_of(_one_of("price", "quality", "battery", "shipping", "support"), 3),
            would_recommend=_FLAG,
        ),
    ),
    "ticket": JsonTask(
        "Triage this support ticket as JSON: I was charged twice for March and nobody answers my emails.",
        _record(
            category=_one_of("billing", "bug", "account", "feature_request"),
            priority=_one_of("low", "medium", "high", "urgent"),
            summary=_TEXT,
            needs_human=_FLAG,
        ),
    ),
    "call": JsonTask(
        "Call the weather function, as JSON, for: What will the weather be in Lisbon over the next 3 days?",
        _record(
            name=_one_of("get_current_weather", "get_forecast"),
            arguments=_record(city=_TEXT, days=_WHOLE, unit=_one_of("celsius", "fahrenheit")),
        ),
    ),
    "event": JsonTask(
        "Make a calendar event as JSON: Budget review on 2027-03-12 in room 4, for 45 minutes, with finance and sales.",
        _record(
            title=_TEXT,
            date={"type": "string", "format": "date"},
            duration_minutes=_WHOLE,
            location=_TEXT,
            attendees=_list_of(_TEXT, 4),
        ),
    ),
    "invoice": JsonTask(
        "Extract the invoice as JSON: Invoice A-1042. 2 keyboards at 35 EUR and 1 monitor at 180 EUR. Total 250 EUR.",
        _record(
            invoice_number=_TEXT,
            currency=_one_of("USD", "EUR", "GBP"),
            line_items=_list_of(_record(description=_TEXT, quantity=_WHOLE, unit_price=_NUMBER), 3),
            total=_NUMBER,
        ),
    ),
    "address": JsonTask(
        "Split this address into JSON: 120 Main Street, Springfield, Illinois 62701, United States.",
        _record(street=_TEXT, city=_TEXT, state=_TEXT, postal_code=_TEXT, country=_TEXT),
    ),
    "entities": JsonTask(
        "List the named entities as JSON: The European Space Agency launched Juice from Kourou in April 2023.",
        _record(entities=_list_of(_record(text=_TEXT, type=_one_of("person", "organization", "location", "date")), 4)),
    ),
    "product": JsonTask(
        "Write a shop listing as JSON for a steel water bottle that holds 750 ml and costs 19 dollars.",
        _record(name=_TEXT, description=_TEXT, price=_NUMBER, in_stock=_FLAG, tags=_list_of(_TEXT, 3)),
    ),
    "grading": JsonTask(
        "Grade this answer as JSON. Question: What is the capital of Australia? Answer: Sydney.",
        _record(
            reasoning=_TEXT,
            verdict=_one_of("correct", "partly_correct", "incorrect"),
            confidence=_one_of("low", "medium", "high"),
        ),
    ),
}


class CopyTask(NamedTuple):
    prompt: str
    opening: str  # how the answer is begun for the model, which is too small to keep to an instruction otherwise


COPY_TASKS = {
    "rename": CopyTask(
        '''Rename the variable `total` to `subtotal` in this function, and change nothing else.

```python
def order_price(items, tax_rate, discount=0.0):
    """Return the price of an order, with tax and after any discount."""
    total = 0.0
    for item in items:
        if item.quantity <= 0:
            raise ValueError(f"bad quantity for {item.name}")
        total += item.quantity * item.unit_price
    total -= total * discount
    return round(total * (1 + tax_rate), 2)
```''',
        "```python\n",
    ),
    "spelling": CopyTask(
        """Correct the spelling in this text, and keep every other word as it is.

The library will be closed on Monday while the heating is repaired. Books that are due on that day can be returned on \
Tuesday without a fine. The reading room on the second floor stays open for studnets who have booked a desk, but they \
must use the side entrance on Mill Lane. We apologise for any inconvenience and expect to recieve visitors as usual \
from nine o'clock the next morning.""",
        "The library",
    ),
    "setting": CopyTask(
        """Change the number of replicas to 5 in this manifest, and print the whole manifest.

```yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: storefront
  namespace: shop
spec:
  replicas: 2
  selector:
    matchLabels:
      app: storefront
  template:
    spec:
      containers:
        - name: web
          image: registry.example.com/storefront:1.8.3
          ports:
            - containerPort: 8080
```""",
        "```yaml\n",
    ),
    "quote": CopyTask(
        """Quote, word for word, the sentences of these terms that are about refunds.

Orders are shipped within three working days of payment. Delivery outside the country may take up to three weeks. A \
refund is given for any item that is returned unused and in its original packaging within thirty days of delivery. \
Refunds are paid to the card that was used for the order, no later than ten working days after the item reaches our \
warehouse. Postage is not refunded unless the item was faulty. Prices include tax and may change without notice.""",
        '"A refund',
    ),
}
