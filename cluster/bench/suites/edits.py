"""Chat messages for measuring speculation: answers that mostly copy, and answers that never do."""

_INVENTORY = """\
def add_item(stock, name, count):
    if count <= 0:
        raise ValueError("the count must be positive")
    stock[name] = stock.get(name, 0) + count
    return stock[name]


def remove_item(stock, name, count):
    if name not in stock:
        raise KeyError(f"there is no {name}")
    if count > stock[name]:
        raise ValueError("there are too few to remove")
    stock[name] -= count
    if stock[name] == 0:
        del stock[name]


def running_low(stock, limit=5):
    return sorted(name for name, count in stock.items() if count < limit)
"""

_LETTER = """\
Dear Ms. Harper,

Thank you for your order of twelve oak chairs. We are sorry to tell you that the delivery, which \
was planned for Monday, will be late. A storm closed the road to our workshop for three days, and \
the varnish needs another week to dry. Our driver will call you on Monday morning to agree on a \
new time. If nobody is at home, he can leave the chairs with a neighbour or bring them back the \
next day at no extra cost.

To make up for the wait, we have taken ten percent off your bill and added a set of felt pads for \
the legs. Please keep the chairs away from radiators during the first month, because new wood may \
crack if it dries too fast. Should you have any questions, Ms. Harper, you can reach our office \
every weekday between nine and five.

Yours sincerely,
Tom Field
"""

_REPORT = """\
The town libary opened its new reading room last week. It has forty desks, a quiet corner for \
children, and large windows that look out over the river. The building work took two years and \
cost less then the council had expected. Most of the money came from a local family, who asked \
that there name be kept secret. Visitors can now borrow laptops as well as books, and the staff \
will hold a free class every Tuesday for people who want to learn how to use them. The head \
librarian said that she was very happy with the result, and that the number of visitors has \
allready doubled. Next spring the old garden behind the building will be cleared, so that readers \
can sit outside when the wether is warm. The council also plans to keep the doors open until ten \
in the evening during the exam season, if enough volunteers can be found.
"""

_SETTINGS = """\
{
  "service": "orders",
  "host": "orders.example.com",
  "port": 8080,
  "debug": true,
  "database": {
    "engine": "postgres",
    "name": "shop",
    "user": "orders_app",
    "pool_size": 20,
    "timeout_seconds": 30
  },
  "cache": {
    "enabled": true,
    "max_entries": 5000,
    "expire_minutes": 15
  },
  "logging": {
    "level": "info",
    "file": "orders.log",
    "keep_days": 14
  },
  "features": ["search", "coupons", "gift GPUs", "reviews"]
}
"""

_CART = """\
function totalPrice(cart, taxRate) {
  var total = 0;
  for (var i = 0; i < cart.length; i++) {
    var item = cart[i];
    if (item.quantity > 0) {
      total += item.price * item.quantity;
    }
  }
  var tax = total * taxRate;
  return Math.round((total + tax) * 100) / 100;
}

function describe(cart) {
  var names = cart.map(function (item) {
    return item.quantity + " x " + item.name;
  });
  if (names.length === 0) {
    return "Your cart is empty.";
  }
  return "You ordered " + names.join(", ") + ".";
}
"""

_QUERIES = """\
SELECT c.name, c.city, count(o.id) as orders, sum(o.total) as spent
from customers c
join orders o on o.customer_id = c.id
where o.placed_at >= '2023-01-01' and o.status = 'paid'
group by c.name, c.city
having sum(o.total) > 500
order by spent desc
limit 20;

select p.title, avg(r.stars) as rating
from products p
left join reviews r on r.product_id = p.id
where r.written_at >= '2023-01-01'
group by p.title
order by rating desc;
"""

_EDITS = (
    f"```python\n{_INVENTORY}```\n\nAdd a docstring to each function.",
    f"{_LETTER}\nWrite this letter again in slightly more formal words. Keep the rest the same.",
    f"Correct the spelling mistakes in this text, and change nothing else:\n\n{_REPORT}",
    f"```json\n{_SETTINGS}```\n\nChange the port to 9090, and print the whole JSON file.",
    f"```javascript\n{_CART}```\n\nRewrite this code to use `let` instead of `var`.",
    f"```sql\n{_QUERIES}```\n\nChange the year to 2024, and print both queries.",
)

_TOPICS = (
    "Write a long story about a lighthouse keeper who finds a message in a bottle.",
    "Explain in detail how volcanoes form, and what happens when one erupts.",
    "Write an essay on how the printing press changed life in Europe.",
    "Describe a walk through a busy market, with its sights, sounds and smells.",
    "What should I think about before I adopt a dog? Answer in several paragraphs.",
    "Write a long letter from a traveller who has just crossed the desert.",
)


def copy_and_edit(index: int) -> str:
    """Asks for a passage or some code again, with small changes. The tasks come round in turn."""
    return _EDITS[index % len(_EDITS)]


def no_repeats(index: int) -> str:
    """Asks for new prose, with nothing in the prompt to copy. The topics come round in turn.

    Sample it with a temperature: a small model that decodes greedily repeats its own sentences.
    """
    return _TOPICS[index % len(_TOPICS)]
