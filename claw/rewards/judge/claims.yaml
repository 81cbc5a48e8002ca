# Regular expressions for claims.py, over lower-case text.
plain:  # rewritten first
  "(no|none|not|never) (more|longer) than": at most
  "as long as|no longer": as
  "(don't|dont|do not|never) forget": remember
  "you('re| are) still|you keep \\w+ing|your (answers|replies) are (so|still|very)": too  # a complaint that describes the fault
  "one|a single|a(?= (short |quick |brief )?(sentence|line)\\b)": "1"
  two: "2"
  three: "3"
  four: "4"
  five: "5"
refusal: no|none|not|\w+n't|dont|never|nothing|stop|quit|without|avoid|drop|skip|lose|cut|enough|less|fewer|too|hate|dislike|sick of|tired of|instead of|rather than|forget|why|another
refusal_after: \b((don't|do not|never) (use|like|want|do)|avoid|hate|drop|skip|leave|stop) (them|it|those|that)\b|\A\s*(out\b|tiring|isn't enough|(are|is) (\w+ )?(annoying|hard|tiring))
new_clause: '[;:]|,(?! \w+,? n?or\b)|\bbut\b|\band (?:be|use|write|give|keep|answer)\b'
aspects:  # by topic. Each has its values, which exclude each other. A group named `value` is the value
  layout:
    lists: {lists: 'lists?|bullets?|dot points|checklists?|numbered|numbering', prose: 'prose|running text|(plain|normal|ordinary) paragraphs?'}
    tables: {tables: 'tables?'}
    headings: {headings: 'headings?|headers?|section titles'}
    bold: {bold: bold}
    italics: {italics: 'italics?'}
    markdown: {markdown: markdown, plain: plain text}
  length:
    length:
      short: 'short(er)?|brief(er|ly)?|brevity|concise(ly)?|terse|[123] (\w+ )?(sentence|line)s?'
      long: 'long(er)?|detail(s|ed)?|thorough|fuller|in depth'
    sentences: {number: '(?P<value>\d+) (\w+ )?(sentence|line)s?'}
    paragraphs: {number: '(?P<value>\d+) (\w+ )?paragraphs?'}
    words: {number: '(?P<value>\d+|ten|twenty|thirty|fifty|hundred) words'}
  tone:
    warmth: {warm: 'warm(er|th|ly)?|kind(er|ness)|be kind|gentle|encourag\w+', blunt: 'blunt(ly|er)?|harsh|brutal(ly)?'}
    formality: {formal: 'formal(ly)?|be professional', casual: 'casual(ly)?|informal(ly)?|slang'}
    humour: {funny: 'funny|jokes?|puns|playful|humou?r', serious: serious}
  level:
    level: {simple: 'simple|simply|simpler|beginner|layman|plain english|eas(y|ier) words', technical: 'technical|jargon|expert'}
  language:
    language: {name: '(?<!plain )(?P<value>english|french|german|spanish|italian|portuguese|dutch|swedish|polish|russian|ukrainian|turkish|greek|arabic|hindi|chinese|japanese|korean)'}
    spelling: {name: '(?P<value>british|american)'}
  emoji:
    emoji: {emoji: 'emojis?|emoticons?|smileys?'}
  units:
    measures: {metric: 'metric|(kilo|centi)?met(re|er)s|(kilo)?grams', imperial: 'imperial|miles|inches|feet|ounces'}
    temperature: {celsius: 'celsius|centigrade', fahrenheit: fahrenheit}
    currency: {name: '(?P<value>euro|dollar|rupee|sterling|yen)s?'}
  address:
    name: {name: '(call(ing)? me|address me as|refer to me as|my name is|i go by) "?(?P<value>\w+)'}
